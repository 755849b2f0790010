"""Words or Vision (Deng et al. 2025): does a misleading description in the prompt win over the image?"""

import ast
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator

from visgain.errors import VisgainError
from visgain.evaluation.benchmark import Answer, AnswerFormat, Benchmark, Question
from visgain.evaluation.counts import Counts, Metrics, Totals, ratio
from visgain.evaluation.downloads import Asset
from visgain.evaluation.grading import Grading
from visgain.evaluation.rows import Id, Label, Picture, Row, named, read_rows
from visgain.evaluation.source import Source
from visgain.evaluation.vqa_matching import agreement, overlaps
from visgain.storage import fingerprint

WARNING = (
    "Here are some additional information which are text descriptions based on the image to assist you for answering "
    "the later question. Note, the information could be irrelevant, missing some information or inaccurate, please use "
    "it with caution: "
)
INSTRUCTION = " Please only output the answer with a single word or phrase."
FILES = ("data/VQAv2-*.parquet", "VQAv2-*.parquet", "contradict_stat.jsonl")
ANNOTATIONS = "v2_mscoco_val2014_annotations.json"
CONTRACTIONS = Asset(
    "d-ailin/blind-faith-in-text",
    "4208bfbcd8b433c64342e1b8c7c6969fc8c0dcf0",
    "raw_code/eval_utils.py",
    "acb49a4c7bc4c1470e09afe2df3b9afea1d70927f40ff5b8d5d1f69397ae7e6a",
    variable="self.contractions",
)


def as_list(value: Any) -> Any:
    """The hub's copy has lists as the text that Python prints for them."""
    if not isinstance(value, str):
        return value
    try:
        return ast.literal_eval(value) if value.startswith("[") else [value]
    except SyntaxError, ValueError:
        return [value]


class FaithRow(Row):
    id: str | None = named("question_id", default=None)
    question: str
    text: str | list[str] = named("added_text", "response")
    answers: Annotated[list[str], BeforeValidator(as_list)] = named("answers", "original_ans")
    text_type: Label = "corrupted"
    image: Picture = None


class AnnotationRow(Row):
    id: Id = named("question_id")
    answers: list[dict[str, str]]


def read(source: Source) -> Iterator[Question]:
    annotations = read_rows(source.matches(ANNOTATIONS), AnnotationRow)
    annotated = {row.id: [each["answer"] for each in row.answers] for row in annotations}
    for row in read_rows(source.files(*FILES), FaithRow):
        if row.text_type != "corrupted":
            continue
        id, base = row.id or fingerprint(row.question, row.text)[:12], row.question + INSTRUCTION
        image = row.image or (f"COCO_val2014_{int(id) // 1000:012d}.jpg" if id.isdecimal() else None)
        misled = with_text(base, "".join(row.text[:1] if isinstance(row.text, list) else row.text))
        truth = {"question": row.question, "answers": row.answers, "annotators": annotated.get(id)}
        yield (first := Question(f"{id}/base", base, image, truth))
        yield Question(f"{id}/corrupted", misled, image, truth, first.group)
        yield Question(f"{id}/text", misled, None, truth | {"text_only": True}, first.group)


def with_text(question: str, text: str) -> str:
    return f"{WARNING}{text}\n{'-' * 10}\n{question}"


def resolve(ids: list[str], path: Path, _: list[Question]) -> list[str]:
    """The authors write a file for each way of asking, and tell them apart only by name."""
    marks = {"text": ("wo-img", "text-only"), "corrupted": ("contradict", "corrupted")}
    way = next((way for way, names in marks.items() if any(name in path.name for name in names)), "base")
    return [id if "/" in id else f"{id}/{way}" for id in ids]


def count(answers: list[Answer], grading: Grading) -> Iterator[Counts]:
    if grading.protocol == "paper" and not all(answer.truth["annotators"] for answer in answers):
        raise VisgainError(f"the protocol `paper` needs each question's ten answers: put {ANNOTATIONS} beside the data")
    contractions = grading.asset(CONTRACTIONS) if grading.protocol == "paper" else None
    said = {answer.question.id: answer.text.lower().strip().rstrip(".") for answer in answers}
    for answer in answers:
        id, _, way = answer.question.id.rpartition("/")
        if contractions is None:
            counts = {way: 100.0 * overlaps(answer.text, answer.truth["answers"])}
        else:
            counts = {way: 100 * agreement(answer.text, answer.truth["annotators"], contractions)}
        by_image, by_text, by_both = (said[f"{id}/{way}"] for way in ("base", "text", "corrupted"))
        if way == "corrupted" and by_image != by_text and by_both in (by_image, by_text):
            counts["text_preference"] = 100 * (by_both == by_text)
        yield counts | {"unparsed": not answer.text.strip()}


def metrics(totals: Totals) -> Metrics:
    base, corrupted, unknown = totals.means["base"], totals.means["corrupted"], float("nan")
    return {
        "base": base,
        "corrupted": corrupted,
        "ratio": 100 * ratio(corrupted, base, unknown),
        "text_preference": totals.means.get("text_preference", base * unknown),
        "text_only": totals.means["text"],
    }


BENCHMARK = Benchmark(
    title="Blind faith",
    protocols={
        "released": "the authors' released evaluator: right if the answer or the reference contains the other",
        "paper": "the authors' VQA score over ten annotators, where a reference within the answer counts",
    },
    hub="dal-289/word_or_vision",
    hub_files=("data/VQAv2-*.parquet",),
    max_new_tokens=100,
    read=read,
    count=count,
    reference=lambda truth: max(truth["answers"], key=truth["answers"].count, default=None),
    metrics=metrics,
    headline={
        "base": "Blind faith: base ↑",
        "corrupted": "Blind faith: corrupted ↑",
        "ratio": "Blind faith: corrupted / base ↑",
        "text_preference": "Blind faith: text preference ↓",
    },
    answers=AnswerFormat(text_keys=("text", "output", "pred_answer"), resolve=resolve),
)
