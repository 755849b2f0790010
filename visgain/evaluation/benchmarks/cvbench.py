"""CV-Bench (Tong et al. 2024): choices about counts, relations, depth and distance."""

from collections.abc import Iterator
from string import ascii_lowercase

from pydantic import Field

from visgain.evaluation.benchmark import LETTER_ANSWER, Answer, AnswerFormat, Benchmark, Question
from visgain.evaluation.counts import Counts, Metrics, Totals
from visgain.evaluation.grading import Grading
from visgain.evaluation.rows import Id, Label, Picture, Row, named, read_rows
from visgain.evaluation.source import Source


class CvRow(Row):
    id: Id = named("idx")
    question: str
    prompt: str
    choices: list[str]
    answer: str = Field(pattern=r"^\([A-Z]\)$")
    source: Label
    task: Label
    image: Picture = named("image", "filename", default=None)


def read(source: Source) -> Iterator[Question]:
    for row in read_rows(source.files("test_?d.parquet", "test.parquet", "test_?d.jsonl"), CvRow):
        yield Question(row.id, row.prompt + LETTER_ANSWER, row.image, row.truth())


def chosen_letter(reply: str) -> str:
    """Cambrian's reading: the first character, so that "Both" is B."""
    text = reply.lower()
    for lead in ("answer is", "answer:"):
        text = text.rpartition(lead)[2]
    return text.strip().lstrip("(")[:1]


def count(answers: list[Answer], _: Grading) -> Iterator[Counts]:
    for answer in answers:
        truth, letter = answer.truth, chosen_letter(answer.text)
        names = ["pooled", f"source/{truth['source']}", f"task/{truth['task']}"]
        unparsed = letter not in list(ascii_lowercase[: len(truth["choices"])])
        yield dict.fromkeys(names, 100 * (letter == truth["answer"][1].lower())) | {"unparsed": unparsed}


def metrics(totals: Totals) -> Metrics:
    """A figure that needs a source which the data lacks is unknown, not a mean of the rest."""
    unknown = totals.means["pooled"] * float("nan")
    ade, coco, omni = (totals.means.get(f"source/{name}", unknown) for name in ("ade20k", "coco", "omni3d"))
    return {"accuracy": (ade + coco) / 4 + omni / 2, "2d": (ade + coco) / 2, "3d": omni, **totals.means}


BENCHMARK = Benchmark(
    title="CV-Bench",
    protocols={"official": "Cambrian's parser; ADE20K and COCO weigh a quarter each, and Omni3D half"},
    hub="nyu-visionx/CV-Bench",
    hub_files=("test_?d.parquet",),
    max_new_tokens=512,
    read=read,
    count=count,
    reference=lambda truth: truth["answer"].strip("()"),
    metrics=metrics,
    headline={"accuracy": "CV-Bench ↑"},
    answers=AnswerFormat(id_keys=("question_id", "idx"), text_keys=("prediction", "text")),
)
