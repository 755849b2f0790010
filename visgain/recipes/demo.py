"""The demo's data: drawn scenes, scikit-image's photographs with model-written conversations, and planted records."""

import json
import random
import shutil
from importlib.resources import files
from pathlib import Path

from visgain.data.coco import write_coco
from visgain.evaluation.vocabulary import with_article, write_vocabulary
from visgain.recipes.conversations import DESCRIBE, Exchanges, llava_record, with_wrong_images, write_records
from visgain.recipes.scene_benchmarks import write_mmbench, write_mmhal
from visgain.recipes.scenes import SHAPES, SYNONYMS, Group, describe, draw_scene, random_scene
from visgain.settings import PrepareSettings

TRAIN_IMAGES, EVAL_IMAGES = 24, 8
TRIVIA = [
    ("What is the capital of France?", "The capital of France is Paris."),
    ("How many days are there in a week?", "There are seven days in a week."),
    ("What is the opposite of hot?", "The opposite of hot is cold."),
    ("Which month comes after March?", "April comes after March."),
    ("What do bees make?", "Bees make honey."),
    ("What is two plus two?", "Two plus two is four."),
    ("Which planet do we live on?", "We live on Earth."),
]


def make_demo(folder: Path, settings: PrepareSettings) -> dict[str, int]:
    assert settings.source
    rng = random.Random(settings.seed)
    train_images, eval_images = settings.train_images or TRAIN_IMAGES, settings.eval_images or EVAL_IMAGES
    conversations = list(json.loads(settings.source.read_text(encoding="utf-8")).items())[: train_images // 4]
    scenes = [random_scene(rng) for _ in range(train_images - len(conversations))]
    names = [f"scene-{number:02d}.png" for number in range(len(scenes))]

    records = []
    for name, scene in zip(names, scenes, strict=True):
        draw_scene(scene, folder / "images" / name)
        records.append(llava_record(f"{Path(name).stem}-description", name, [(DESCRIBE, describe(scene))]))
        records.append(llava_record(f"{Path(name).stem}-questions", name, scene_questions(scene, rng)))
    for name, talks in conversations:
        shutil.copyfile(str(files("skimage.data") / name), folder / "images" / name)
        records += [llava_record(f"photo-{Path(name).stem}-{n}", name, talk) for n, talk in enumerate(talks)]
    records += with_wrong_images(records, settings.swapped, rng)
    for number, exchange in enumerate(TRIVIA[:5]):
        records.append(llava_record(f"no-image-needed-{number}", rng.choice(names), [exchange]))
    records += [llava_record(f"text-only-{number}", None, [exchange]) for number, exchange in enumerate(TRIVIA[5:])]
    records.append(
        llava_record("two-images", [names[0], names[-1]], [("Describe the second image.", describe(scenes[-1]))])
    )
    rng.shuffle(records)
    write_records(folder / "records.json", records)

    evaluation = folder / "evaluation"
    held_out = {evaluation / f"held-out-{number:02d}.png": random_scene(rng) for number in range(eval_images)}
    write_coco(evaluation, [draw_scene(scene, path) for path, scene in held_out.items()], list(SHAPES))
    write_mmbench(folder / "mmbench.tsv", held_out, rng)
    write_mmhal(folder / "mmhal.json", held_out, rng)
    write_vocabulary(folder / "assets", [[shape, *SYNONYMS.get(shape, ())] for shape in SHAPES])
    return {"records": len(records), "train_images": train_images, "eval_images": eval_images}


def scene_questions(scene: list[Group], rng: random.Random) -> Exchanges:
    placed, seen = rng.sample(scene, 2)
    absent = rng.choice([shape for shape in SHAPES if all(group.shape != shape for group in scene)])
    presence = [
        (f"Can you see {with_article(seen.shape)}?", f"Yes, I see {seen}."),
        (f"Can you see {with_article(absent)}?", f"No, I see no {absent}."),
    ]
    return [(f"What is at the {placed.place}?", f"I see {placed}."), *rng.sample(presence, 2)]
