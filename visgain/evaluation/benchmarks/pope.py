"""POPE (Li et al. 2023): yes-or-no questions on present objects, and on absent ones chosen in three ways."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from visgain.errors import VisgainError
from visgain.evaluation.benchmark import SHORT_ANSWER, Answer, AnswerFormat, Benchmark, Question
from visgain.evaluation.counts import Counts, Metrics, Totals, ratio
from visgain.evaluation.grading import Grading, need_labels
from visgain.evaluation.negatives import SPLITS, object_questions
from visgain.evaluation.rows import Id, Label, Picture, Row, named, read_rows
from visgain.evaluation.source import Source
from visgain.evaluation.vocabulary import words

FILES = ("*_pope_*.json", "coco/*_pope_*.json", "output/coco/*_pope_*.json", "data/test-*.parquet", "test-*.parquet")
ID_STEP = 10_000_000  # ids restart in each split, so LLaVA adds a multiple of this
OLD_RANDOM_ROWS = 2910
Word = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)


class PopeRow(Row):
    id: Id = named("question_id", default="")
    question: str = named("text", "question")
    label: Annotated[Literal["yes", "no"] | None, Word] = named("label", "answer", "gt_answer", default=None)
    split: Label = named("category", default="")
    image: Picture = None


def read(source: Source) -> Iterator[Question]:
    for split, row in official_rows(source) if source.path.is_file() or source.matches(*FILES) else built_rows(source):
        text = row.question.strip().removesuffix(SHORT_ANSWER)
        truth = {"question": text, "label": row.label, "split": split}
        yield Question(f"{split}/{split_id(row.id)[1]}", text + SHORT_ANSWER, row.image, truth)


def built_rows(source: Source) -> Iterator[tuple[str, PopeRow]]:
    return ((row["category"], PopeRow.model_validate(row)) for row in object_questions(source))


def official_rows(source: Source) -> Iterator[tuple[str, PopeRow]]:
    texts: dict[str, list[str]] = {}
    for path in source.files(*FILES):
        for number, row in enumerate(read_rows([path], PopeRow), 1):
            row.id, split = row.id or str(number), row.split or split_in(path) or "all"
            texts.setdefault(split, []).append(row.question)
            yield split, row
    # Each whole split of August 2023 misspells "image" somewhere, and so does the adversarial one of October 2023.
    old = {split: any("imange" in t for t in asked) for split, asked in texts.items() if len(asked) >= OLD_RANDOM_ROWS}
    if any(is_old for split, is_old in old.items() if split != "adversarial") and not all(old.values()):
        each = ", ".join(f"{split} is {'that of August 2023' if is_old else 'newer'}" for split, is_old in old.items())
        raise VisgainError(f"{source.path} mixes POPE's revisions: {each}")


def split_in(path: Path) -> str | None:
    found = [split for split in SPLITS if split in path.name.lower()]
    return found[0] if len(found) == 1 else None


def split_id(id: str) -> tuple[int, int | str]:
    return divmod(int(id), ID_STEP) if re.fullmatch(r"[12]?\d{1,7}", id) else (0, id)


def resolve(ids: list[str], path: Path, questions: list[Question]) -> list[str]:
    parts, splits = list(map(split_id, ids)), {question.truth["split"] for question in questions}
    if any(offset for offset, _ in parts):
        return [f"{SPLITS[offset]}/{number}" for offset, number in parts]
    split = (splits != {"all"} and split_in(path)) or (min(splits) if len(splits) == 1 else SPLITS[0])
    return [f"{split}/{number}" for _, number in parts]


def write(answers: list[Answer]) -> Any:
    rows = []
    for answer in answers:
        split, _, number = answer.question.id.partition("/")
        id = int(number) + ID_STEP * (SPLITS.index(split) if split in SPLITS else 0) if number.isdecimal() else number
        rows.append({"question_id": id, "prompt": answer.question.prompt, "text": answer.text})
    return rows


def says_yes(answer: str) -> bool:
    """The official reading: anything is a yes unless its first sentence holds one of three exact words."""
    return not {"No", "no", "not"} & set(answer.split(".")[0].replace(",", "").split(" "))


def count(answers: list[Answer], _: Grading) -> Iterator[Counts]:
    need_labels([answer.truth["label"] for answer in answers], "they are in POPE's coco_pope_*.json files")
    for answer in answers:
        yes, present, said = (
            says_yes(answer.text),
            answer.truth["label"] == "yes",
            set(words(answer.text.split(".")[0])),
        )
        cells = {
            "tp": yes and present,
            "fp": yes and not present,
            "fn": present and not yes,
            "tn": not (yes or present),
        }
        # Unparsed: counted as a yes only because it lacks the three words, as "NO" and "Maybe" do.
        yield {f"{answer.truth['split']}/{cell}": n for cell, n in cells.items()} | {
            "unparsed": yes and "yes" not in said
        }


def metrics(totals: Totals) -> Metrics:
    by_split = {}
    for split in dict.fromkeys(name.rpartition("/")[0] for name in totals.sums):
        tp, fp, fn, tn = (totals.sums[f"{split}/{cell}"] for cell in ("tp", "fp", "fn", "tn"))
        by_split[split] = {
            "f1": 100 * ratio(2 * tp, 2 * tp + fp + fn),
            "accuracy": 100 * ratio(tp + tn, tp + fp + fn + tn),
            "precision": 100 * ratio(tp, tp + fp),
            "recall": 100 * ratio(tp, tp + fn),
            "yes": 100 * ratio(tp + fp, tp + fp + fn + tn),
        }
    means: Any = {name: sum(each[name] for each in by_split.values()) / len(by_split) for name in by_split[split]}
    return means | {f"{split}/{name}": value for split, each in by_split.items() for name, value in each.items()}


BENCHMARK = Benchmark(
    title="POPE",
    protocols={"official": "the official parser, and the mean of the splits"},
    hub="lmms-lab-encoder/POPE",
    hub_files=("data/test-*.parquet",),
    max_new_tokens=128,
    read=read,
    count=count,
    reference=lambda truth: truth["label"],
    metrics=metrics,
    headline={"f1": "POPE F1 ↑", "accuracy": "POPE accuracy ↑", "yes": "POPE said yes, %"},
    answers=AnswerFormat(
        write=write,
        text_keys=("model_answer", "answer", "text"),
        resolve=resolve,
        numbered=True,
        hint="POPE's revisions must not be mixed: that of August 2023, which LLaVA uses, "
        "has 2,910 random questions, and the later ones 3,000 others.",
    ),
)
