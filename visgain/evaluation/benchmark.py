"""What a benchmark is. Each file in `benchmarks/` defines one, as `BENCHMARK`, and is found by its name."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

from visgain.evaluation.counts import Counts, Metrics, Totals
from visgain.evaluation.grading import Grading
from visgain.evaluation.source import Source
from visgain.storage import digest

SHORT_ANSWER = "\nAnswer the question using a single word or phrase."
LETTER_ANSWER = "\nAnswer with the option's letter from the given choices directly."


@dataclass
class Question:
    id: str
    prompt: str
    image: str | bytes | None  # a file's name, or its content
    truth: dict[str, Any]  # all that grading needs, as JSON. A `question` here is checked against the answers' own
    group: str = ""  # questions of one group are resampled together. By default, those about one image

    def __post_init__(self) -> None:
        self.group = self.group or self.image_name or self.id

    @cached_property
    def image_name(self) -> str | None:
        return digest(self.image) if isinstance(self.image, bytes) else self.image


@dataclass
class Answer:
    question: Question
    text: str
    hit_limit: bool | None = None  # not known for answers that another tool wrote

    @property
    def truth(self) -> dict[str, Any]:
        return self.question.truth


def llava_answers(answers: list[Answer]) -> Any:
    return [{"question_id": as_number(a.question.id), "prompt": a.question.prompt, "text": a.text} for a in answers]


def as_number(id: str) -> int | str:
    return int(id) if id.isdecimal() and str(int(id)) == id else id


@dataclass(frozen=True)
class AnswerFormat:
    suffix: str = ".jsonl"
    write: Callable[[list[Answer]], Any] = llava_answers
    id_keys: tuple[str, ...] = ("question_id",)
    text_keys: tuple[str, ...] = ("text",)
    # For formats in which an id alone does not name a question: a file's ids, its path, and the questions.
    resolve: Callable[[list[str], Path, list[Question]], list[str]] = lambda ids, path, questions: ids
    numbered: bool = False  # rows that repeat their question may go without an id, and are numbered from 1
    hint: str = ""  # the usual cause when answers and questions do not match


@dataclass(frozen=True)
class Benchmark:
    title: str
    protocols: Mapping[str, str]  # what each means. The first is the default
    hub: str
    hub_files: tuple[str, ...]
    max_new_tokens: int
    read: Callable[[Source], Iterable[Question]]
    count: Callable[[list[Answer], Grading], Iterable[Counts]]  # one for each answer, with `unparsed` among them
    reference: Callable[[dict[str, Any]], str | None]  # a right answer, from a question's truth that has one
    headline: Mapping[str, str]  # the metrics in the table of results, and their labels
    metrics: Callable[[Totals], Metrics] = lambda totals: totals.means
    answers: AnswerFormat = field(default_factory=AnswerFormat)
    without_judge: str | None = None  # the default protocol where no endpoint is set
    decimals: int = 1


def load_benchmark(name: str) -> Benchmark:
    return import_module(f"visgain.evaluation.benchmarks.{name.replace('-', '_')}").BENCHMARK
