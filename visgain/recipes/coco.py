"""Any COCO-format folder to training records and held-out evaluation images."""

import random
import shutil
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from visgain.data.coco import Photo, read_coco, write_coco
from visgain.errors import VisgainError
from visgain.evaluation.benchmark import SHORT_ANSWER
from visgain.evaluation.negatives import co_occurrences, is_there
from visgain.evaluation.vocabulary import NO_CLASS, plural, vocabulary_lines, with_article, words, write_vocabulary
from visgain.recipes.conversations import (
    DESCRIBE,
    Exchanges,
    Mention,
    claim,
    description_record,
    llava_record,
    with_wrong_images,
    write_records,
)
from visgain.settings import PrepareSettings
from visgain.storage import write_json_lines

CAPTION = "Write a caption."


def make_coco(folder: Path, settings: PrepareSettings) -> dict[str, int]:
    """The records name their images relative to the source, so only the held-out ones are copied."""
    assert settings.source
    photos, classes = read_coco(settings.source)
    # The noise has its own draws, so that all else is the same with and without it.
    rng, noise = random.Random(settings.seed), random.Random(f"noise {settings.seed}")
    rng.shuffle(photos)
    eval_images = settings.eval_images or min(500, max(1, len(photos) // 4))
    train_images = settings.train_images or max(1, len(photos) - eval_images)
    if eval_images + train_images > len(photos):
        raise VisgainError(
            f"{train_images} training and {eval_images} evaluation images were asked for, "
            f"and {settings.source} has {len(photos)} with boxes"
        )

    records, captions = [], []
    training = photos[eval_images : eval_images + train_images]
    misled = {photo.path for photo in noise.sample(training, round(settings.false_objects * len(training)))}
    together = co_occurrences(training)
    for photo in training:
        name = photo.path.relative_to(settings.source).as_posix()
        false = likeliest_absent(photo, classes, together) if photo.path in misled else None
        pieces = description(photo, false, rng, noise)
        records.append(description_record(f"{photo.path.stem}-description", name, DESCRIBE, pieces))
        records.append(llava_record(f"{photo.path.stem}-questions", name, object_questions(photo, classes, rng)))
        captions += [llava_record(photo.path.stem, name, [(CAPTION, text)]) for text in photo.captions]
    rng.shuffle(records)
    if planted := with_wrong_images(records, settings.swapped, noise):
        noise.shuffle(records := records + planted)

    evaluation = folder / "evaluation"
    held_out = []
    for photo in photos[:eval_images]:
        held_out.append(replace(photo, path=evaluation / "images" / photo.path.relative_to(settings.source)))
        held_out[-1].path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(photo.path, held_out[-1].path)
    write_coco(evaluation, held_out, classes)
    write_vocabulary(folder / "assets", vocabulary_for(classes))
    write_records(folder / "records.json", records)
    write_records(folder / "captions.json", captions)
    write_json_lines(folder / "blind-faith.jsonl", misleading_questions(held_out, classes, folder, rng))
    return {"records": len(records), "train_images": train_images, "eval_images": eval_images}


def misleading_questions(photos: list[Photo], classes: list[str], folder: Path, rng: random.Random) -> Iterator[object]:
    """For each photograph, a present object that a text denies, and an absent one that it asserts."""
    for number, photo in enumerate(photos):
        absent = [name for name in classes if name not in photo.objects]
        for answer, names in (("yes", photo.objects), ("no", absent)):
            for name in rng.sample(names, min(1, len(names))):
                yield {
                    "question_id": f"{number}-{answer}",
                    "image": photo.path.relative_to(folder).as_posix(),
                    "question": is_there(name),
                    "response": claim(name, answer == "no"),
                    "original_ans": [answer],
                }


def vocabulary_for(classes: list[str]) -> list[list[str]]:
    """Only these classes: one that nobody labelled would count as a hallucination wherever it is named."""
    known = {line[0]: line for line in vocabulary_lines(Path(__file__).with_name("coco_vocabulary.txt"))}
    return [known.get(name, [name]) for name in (*(" ".join(words(name)) for name in classes), NO_CLASS)]


def likeliest_absent(photo: Photo, classes: list[str], together: dict[str, Counter[str]]) -> str | None:
    """The object that a writer would add from habit."""
    absent = (name for name in classes if name not in photo.objects)
    return max(absent, key=lambda name: sum(together[other][name] for other in photo.objects), default=None)


def description(photo: Photo, false: str | None, rng: random.Random, noise: random.Random) -> list[str | Mention]:
    """One caption, and then the labelled objects. Captions paraphrase each other, so several would teach repeating."""
    captions = rng.sample(photo.captions, min(1, len(photo.captions)))
    counts = Counter(box.name for box in photo.boxes).most_common()
    crowds = {box.name for box in photo.boxes if box.crowd}
    if false:  # among the single objects, where it does not stand out
        counts.insert(noise.randint(sum(count > 1 for _, count in counts), len(counts)), (false, 1))
    pieces: list[str | Mention] = [f"{caption[0].upper()}{caption[1:].rstrip('. ')}. " for caption in captions]
    for place, (name, count) in enumerate(counts):
        several = name in crowds or count > 1
        number = "many" if name in crowds else str(count) if several else with_article(name).split()[0]
        joint = "The image shows" if not place else " and" if place == len(counts) - 1 else ","
        pieces += [f"{joint} {number} ", Mention(plural(name) if several else name, name, name != false)]
    return [*pieces, "."]


def object_questions(photo: Photo, classes: list[str], rng: random.Random) -> Exchanges:
    """As many absent objects as present ones, so that training teaches no leaning to yes or no, and one count."""
    present = rng.sample(photo.objects, min(2, len(photo.objects)))
    others = [name for name in classes if name not in photo.objects]
    absent = rng.sample(others, min(len(present), len(others)))
    exchanges = [
        (f"Can you see {with_article(name)}?", "Yes." if name in present else "No.") for name in present + absent
    ]
    if not any(box.crowd for box in photo.boxes if box.name == present[0]):  # a crowd has one box for many
        count = Counter(box.name for box in photo.boxes)[present[0]]
        exchanges.append((f"How many {plural(present[0])} are there?", f"{count}."))
    rng.shuffle(exchanges)
    return [(exchanges[0][0] + SHORT_ANSWER, exchanges[0][1]), *exchanges[1:]]
