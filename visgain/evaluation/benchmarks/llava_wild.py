"""LLaVA-Bench-in-the-Wild (Liu et al. 2023): a judge's marks for the model, relative to those for GPT-4's answers."""

import json
import math
from collections.abc import Iterator

import numpy as np

from visgain.errors import VisgainError
from visgain.evaluation.benchmark import Answer, Benchmark, Question
from visgain.evaluation.counts import Counts, Metrics, Totals, ratio
from visgain.evaluation.downloads import Asset
from visgain.evaluation.grading import Grading
from visgain.evaluation.rows import Id, Label, Picture, Row, named, read_rows
from visgain.evaluation.source import Source

SYSTEM = "You are a helpful and precise assistant for checking the quality of the answer."
UNREAD = (-1.0, -1.0)  # the official script leaves this pair in its means
RULES = Asset(
    "haotian-liu/LLaVA",
    "c121f0432da27facab705978f83c4ada465e46fd",
    "llava/eval/table/rule.json",
    "dd7345a44ce9f7a24e51a30ee030cdab32346f9d08e3359c80545ff1312b1e07",
)


class Reference(Row):
    id: Id = named("question_id")
    text: str


class Context(Row):
    image: str
    caption: str | list[str]


class WildRow(Row):
    id: Id = named("question_id")
    question: str = named("text", "question")
    category: Label
    image: Picture
    caption: str | list[str] | None = None
    reference: str | None = named("gpt_answer", default=None)


def read(source: Source) -> Iterator[Question]:
    rows = list(read_rows(source.files("questions.jsonl", "data/train-*.parquet"), WildRow))
    if any(row.reference is None for row in rows):  # as first released, in three files
        references = {row.id: row.text for row in read_rows([source.folder / "answers_gpt4.jsonl"], Reference)}
        captions = {row.image: row.caption for row in read_rows([source.folder / "context.jsonl"], Context)}
        for row in rows:
            row.reference, row.caption = references.get(row.id), captions.get(str(row.image))
    for row in rows:
        if row.reference is None or row.caption is None:
            raise VisgainError(f"{source.folder} lacks the reference answer or the caption for question {row.id}")
        row.category = row.category.removeprefix("llava_bench_")
        row.caption = row.caption if isinstance(row.caption, str) else "\n".join(row.caption)
        yield Question(row.id, row.question, row.image, row.truth())


def request(answer: Answer, rules: str) -> str:
    truth = answer.truth
    try:
        rule = json.loads(rules)[f"llava_bench_{truth['category']}"]
        role, instruction = rule["role"], rule["prompt"]
    except ValueError, KeyError, TypeError:
        raise VisgainError(f"rule.json has no rule for llava_bench_{truth['category']}") from None
    blocks = [f"[Context]\n{truth['caption']}", f"[Question]\n{truth['question']}"]
    for number, text in enumerate((truth["reference"], answer.text), 1):
        blocks += [f"[{role} {number}]\n{text}", f"[End of {role} {number}]"]
    return "\n\n".join([*blocks, f"[System]\n{instruction}", ""])


def marks(reply: str) -> tuple[float, float]:
    try:
        reference, model = map(float, reply.split("\n")[0].replace(",", " ").split(" "))
    except ValueError:
        return UNREAD
    return (reference, model) if math.isfinite(reference + model) else UNREAD


def count(answers: list[Answer], grading: Grading) -> Iterator[Counts]:
    rules = grading.rubric(RULES)
    texts = [request(answer, rules) for answer in answers]
    replies = grading.judge.ask(texts, "gpt-4-0314", SYSTEM, temperature=0.2, max_tokens=1024)
    for answer, pair in zip(answers, map(marks, replies), strict=True):
        parts, sides = ("", f"{answer.truth['category']}/"), dict(zip(("reference", "model"), pair, strict=True))
        yield {part + side: mark for part in parts for side, mark in sides.items()} | {"unparsed": pair == UNREAD}


def metrics(totals: Totals) -> Metrics:
    """Rounded where the official script rounds: published figures are means of its printed ones."""
    results = {}
    for part in (name.removesuffix("model") for name in totals.means if name.endswith("model")):
        reference, model = (rounded(totals.means[part + side], 3) for side in ("reference", "model"))
        results[f"{part}relative"] = rounded(ratio(model, reference, np.nan) * 100, 1)
        results |= {f"{part}reference": rounded(reference * 10, 1), f"{part}model": rounded(model * 10, 1)}
    return results


def rounded(values: np.ndarray, digits: int) -> np.ndarray:
    return np.array([round(value, digits) for value in values.tolist()])  # NumPy's rounding differs at halves


BENCHMARK = Benchmark(
    title="LLaVA-W",
    protocols={"official": "LLaVA's rubric and parser"},
    hub="liuhaotian/llava-bench-in-the-wild",
    hub_files=("*.jsonl", "images/*", "data/train-*.parquet"),
    max_new_tokens=1024,
    read=read,
    count=count,
    reference=lambda truth: truth["reference"],
    metrics=metrics,
    headline={"relative": "LLaVA-W ↑"},
)
