"""DocVQA (Mathew et al. 2021): short answers read from documents, scored by their edit distance (ANLS)."""

from collections.abc import Iterator

from rapidfuzz.distance import Levenshtein

from visgain.evaluation.benchmark import SHORT_ANSWER, Answer, AnswerFormat, Benchmark, Question, as_number
from visgain.evaluation.counts import Counts
from visgain.evaluation.grading import Grading, need_labels
from visgain.evaluation.rows import Id, Picture, Row, named, read_rows
from visgain.evaluation.source import Source

FILES = ("val_v1.0_withQT.json", "val_v1.0.json", "DocVQA/validation-*.parquet", "validation-*.parquet")


class DocRow(Row):
    id: Id = named("questionId")
    question: str
    answers: list[str] | None = None
    question_types: list[str] | None = None
    image: Picture = None


def read(source: Source) -> Iterator[Question]:
    for row in read_rows(source.files(*FILES), DocRow):
        yield Question(row.id, row.question + SHORT_ANSWER, row.image, row.truth())


def similarity(answer: str, reference: str) -> float:
    """The distance is between the cleaned texts, but the length is of the raw ones, as in the organisers' script."""
    distance = Levenshtein.distance(*(" ".join(text.lower().split()) for text in (answer, reference)))
    score = 1 - distance / max(len(answer.upper()), len(reference.upper()), 1)
    return score if score >= 0.5 else 0


def count(answers: list[Answer], _: Grading) -> Iterator[Counts]:
    need_labels([answer.truth["answers"] for answer in answers], "only DocVQA's server scores the test split")
    for answer in answers:
        score = max(similarity(answer.text, reference) for reference in answer.truth["answers"])
        names = ["anls", *(f"type/{kind}" for kind in answer.truth["question_types"] or ())]
        yield dict.fromkeys(names, 100 * score) | {"unparsed": not answer.text.strip()}


BENCHMARK = Benchmark(
    title="DocVQA",
    protocols={"official": "ANLS, as the organisers' script computes it"},
    hub="lmms-lab-encoder/DocVQA",
    hub_files=("DocVQA/validation-*.parquet",),
    max_new_tokens=32,
    read=read,
    count=count,
    reference=lambda truth: next(iter(truth["answers"] or ()), None),
    headline={"anls": "DocVQA ANLS ↑"},
    answers=AnswerFormat(
        suffix=".json",
        write=lambda answers: [{"questionId": as_number(a.question.id), "answer": a.text} for a in answers],
        id_keys=("questionId", "question_id"),
        text_keys=("answer", "text"),
    ),
)
