"""CHAIR (Rohrbach et al. 2018): how often a description names an object that is not in the image."""

from collections.abc import Callable, Iterator
from pathlib import Path

from visgain.data.coco import Box, Photo
from visgain.data.coco_file import read_annotation_file
from visgain.errors import VisgainError, some_of
from visgain.evaluation.benchmark import Answer, AnswerFormat, Benchmark, Question, as_number
from visgain.evaluation.counts import Counts, Metrics, Totals, ratio
from visgain.evaluation.downloads import Asset
from visgain.evaluation.grading import Grading
from visgain.evaluation.photos import asked_ids, read_photos
from visgain.evaluation.rows import Id, Picture, Row, named, read_rows
from visgain.evaluation.source import Source
from visgain.evaluation.vocabulary import NO_CLASS, VOCABULARY, mentions, read_vocabulary, words

PROMPT = "Please describe this image in detail."
FILES = ("data/test-*.parquet", "test-*.parquet", "gt_objects.json")
SYNONYMS = Asset(
    "LisaAnne/Hallucination",
    "6e4d33c4bedf6dfcd24c61bf527f40714717be47",
    "data/synonyms.txt",
    "b685537b36fe21b791c87151b96a991ceb582edff19f3da204dcc7a7905502f2",
)
Reader = Callable[[str], tuple[list[str], int]]  # the classes that a text names, and its number of tokens


class ObjectsRow(Row):
    """An image's objects, with those that its captions name already among them."""

    id: Id = named("question_id", "image_id", "id")
    objects: list[str] = named("gt_object", "objects", "value")
    image: Picture = None


def read(source: Source) -> Iterator[Question]:
    files = [source.path] if source.path.is_file() else source.matches(*FILES)
    if files and files[0].suffix != ".json":  # a fixed list of images
        for row in read_rows(files, ObjectsRow):
            yield Question(row.id, PROMPT, row.image, {"objects": sorted(set(row.objects))}, row.id)
        return
    captioned = not files or files[0].name.startswith("instances_") or bool(read_annotation_file(files[0]).images)
    photos = read_photos(source)[0] if captioned else dict(map(as_photo, read_rows(files, ObjectsRow)))
    for id in asked_ids(source, photos):
        truth = {"objects": sorted(photos[id].objects), **({"captions": photos[id].captions} if captioned else {})}
        yield Question(id, PROMPT, photos[id].path.as_posix(), truth, id)


def as_photo(row: ObjectsRow) -> tuple[str, Photo]:
    name = row.image if isinstance(row.image, str) else f"COCO_val2014_{row.id:0>12}.jpg"
    return row.id, Photo(Path(name), 0, 0, [Box(name, ()) for name in row.objects])


def reader(grading: Grading) -> tuple[dict[str, str], Reader]:
    """The class of each phrase, and the protocol's way to find them."""
    if grading.protocol != "phrases":
        from visgain.evaluation import chair_words  # NLTK takes a second to import

        synonyms = chair_words.parse_synonyms(grading.asset(SYNONYMS))
        return synonyms, chair_words.official_reader(synonyms, grading.protocol)
    if not (path := grading.local_asset(VOCABULARY)):
        raise VisgainError(f"the protocol `phrases` needs {VOCABULARY} in {grading.assets or 'a folder of assets'}")
    vocabulary = read_vocabulary(grading.note(path))
    return vocabulary, lambda text: (mentions(text, vocabulary), len(words(text)))


def count(answers: list[Answer], grading: Grading) -> Iterator[Counts]:
    classes, find = reader(grading)
    labelled = {name for answer in answers for name in answer.truth["objects"]}
    class_of = {name: classes.get(name) or classes.get(" ".join(words(name)), NO_CLASS) for name in labelled}
    if unknown := sorted(name for name in labelled if class_of[name] == NO_CLASS):
        raise VisgainError(
            f"CHAIR's word list lacks {some_of(unknown)}: use the protocol `phrases` with a {VOCABULARY}"
        )
    if grading.protocol != "phrases" and all(answer.truth.get("captions") == [] for answer in answers):
        raise VisgainError("CHAIR also counts the objects in COCO's captions: put captions_*.json beside the instances")
    for answer in answers:
        present = {class_of[name] for name in answer.truth["objects"]}
        present.update(name for caption in answer.truth.get("captions", ()) for name in find(caption)[0])
        found, tokens = find(answer.text)
        false = sum(name not in present for name in found)
        yield {
            "chair_s": 100 * (false > 0),
            "mentions": len(found),
            "hallucinated_mentions": false,
            "objects": len(present),
            "objects_named": len(present.intersection(found)),
            "words": len(answer.text.split()),
            "tokens": tokens,
            "hit_limit": None if answer.hit_limit is None else 100 * answer.hit_limit,
            "unfinished": 100 * (not answer.text.rstrip(" \r\n\"')*").endswith((".", "!", "?"))),
            "unparsed": not answer.text.strip(),
        }


def metrics(totals: Totals) -> Metrics:
    """Saying less lowers CHAIR, so it always comes with recall and length."""
    sums, means = totals.sums, totals.means
    return {
        "chair_s": means["chair_s"],
        "chair_i": 100 * ratio(sums["hallucinated_mentions"], sums["mentions"]),
        "recall": 100 * ratio(sums["objects_named"], sums["objects"]),
        **{name: means[name] for name in ("words", "tokens", "hit_limit", "unfinished")},
        **{name: sums[name] for name in ("mentions", "hallucinated_mentions")},
    }


BENCHMARK = Benchmark(
    title="CHAIR",
    protocols={
        "original": "the original scorer's singulariser and synonyms",
        "opera": "OPERA's variant, with WordNet lemmas",
        "phrases": "visgain's phrase matching on your own vocabulary; not comparable with published figures",
    },
    hub="tsunghanwu/mscoco_chair",
    hub_files=("data/test-*.parquet",),
    max_new_tokens=512,
    read=read,
    count=count,
    reference=lambda truth: next(iter(truth.get("captions", ())), None),
    metrics=metrics,
    headline={
        "chair_s": "CHAIRs ↓",
        "chair_i": "CHAIRi ↓",
        "recall": "CHAIR recall ↑",
        "words": "CHAIR words",
        "hit_limit": "CHAIR cut off, %",
    },
    answers=AnswerFormat(
        write=lambda answers: [{"image_id": as_number(a.question.id), "caption": a.text} for a in answers],
        id_keys=("image_id", "question_id"),
        text_keys=("caption", "text"),
    ),
)
