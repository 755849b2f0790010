"""MMBench (Liu et al. 2023): a choice counts only if it is right in every rotation of the options."""

import base64
import binascii
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import takewhile

from visgain.errors import VisgainError, some_of
from visgain.evaluation.benchmark import LETTER_ANSWER, Answer, AnswerFormat, Benchmark, Question
from visgain.evaluation.counts import Counts
from visgain.evaluation.downloads import Asset
from visgain.evaluation.grading import Grading, fill, need_labels
from visgain.evaluation.rows import Picture, Row, named, plain_id, read_rows
from visgain.evaluation.source import Source

ROTATION_STEP = 1_000_000
LONGEST_REFERENCE = 64  # a shorter image cell holds the index of another row
REFUSALS = (
    "Sorry, I can't help with images of people yet.",
    "I can't process this file.",
    "I'm sorry, but without the image provided",
    "Cannot determine the answer",
)
RUBRIC = Asset(
    "open-compass/VLMEvalKit",
    "e8e78f05f3080fe28154f2130321f17951c3be94",
    "vlmeval/dataset/utils/multiple_choice.py",
    "39188c274e60899ceeff9f4180cbf0f9c798dd8954da0f9dccc85da0951d54c6",
    variable="tmpl",
)
FINAL_LINE = re.compile(
    r"""(
          (the\s+)? ((final|correct|best)\s+)? (answer|option|choice) \s* (is\s+ | [:\uff1a=]\s*)
        | .* (→|⇒|->) \s* (option|choice) \s+
    )? [(\[]? (?P<letter>[a-z]) [)\]]? [.。!]?""",
    re.IGNORECASE | re.VERBOSE,
)
STATED_LETTER = re.compile(r"answer\s+is\s+\**(?!(?-i:a)\s+[a-z])([a-d])\b", re.IGNORECASE)  # not the article
Cell = str | None


class MmbenchRow(Row):
    index: int
    g_index: int | None = None
    question: str
    hint: Cell = None
    A: str
    B: str
    C: Cell = None
    D: Cell = None
    answer: Cell = None
    category: Cell = None
    ability: Cell = named("l2-category", "L2-category", default=None)
    image: Picture = None

    @property
    def options(self) -> dict[str, str]:
        cells = {"A": self.A, "B": self.B, "C": self.C or "", "D": self.D or ""}
        return dict(takewhile(lambda option: option[1].strip().lower() not in ("", "nan"), cells.items()))


def filled(cell: Cell) -> str:
    return "" if cell is None or cell.strip().lower() in ("", "nan", "none") else cell


def read(source: Source) -> Iterator[Question]:
    files = source.files("en/dev-*.parquet", "dev-*.parquet", "*.tsv")
    if len(files) > 1 and files[0].suffix == ".tsv":
        raise VisgainError(f"{source.path} has several editions, {some_of(path.name for path in files)}: name one")
    rows = list(read_rows(files, MmbenchRow))
    cells = {str(row.index): row.image for row in rows}
    rotations: dict[int, list[MmbenchRow]] = defaultdict(list)
    for row in rows:
        rotations[row.index % ROTATION_STEP if row.g_index is None else row.g_index].append(row)
    for group in rotations.values():
        clear_empty_options(group)
    if broken := [str(first) for first, group in rotations.items() if lacks_rotations(first, group)]:
        raise VisgainError(f"{source.path} lacks rotations of {len(broken):,} questions: {some_of(broken)}")

    for first, group in rotations.items():
        image = picture(next(row for row in group if row.index == first), cells, source)
        for row in group:
            lines = [filled(row.hint), row.question, *(f"{letter}. {text}" for letter, text in row.options.items())]
            truth = {
                "question": row.question,
                "first": str(first),
                "options": row.options,
                "answer": filled(row.answer).strip().upper(),
                "kinds": {"category": filled(row.category), "l2-category": filled(row.ability)},
            }
            if truth["answer"] and truth["answer"] not in tuple("ABCD"):
                raise VisgainError(f"{source.path}: the answer of {row.index} is {row.answer!r}, not a letter to D")
            prompt = "\n".join(filter(None, lines)) + LETTER_ANSWER
            yield Question(str(row.index), prompt, image, truth, "" if image else str(first))


def clear_empty_options(rows: list[MmbenchRow]) -> None:
    """`None` is an empty cell where it fills the last columns of every rotation, and an option where it moves."""
    for letter in "DC":
        if any(filled(getattr(row, letter)) or filled(row.answer).strip().upper() == letter for row in rows):
            return
        for row in rows:
            setattr(row, letter, None)


def lacks_rotations(first: int, rows: list[MmbenchRow]) -> bool:
    """There is a row for each option that moves. One such as "None of these" stays in its place."""
    moving = sum(len({row.options.get(letter) for row in rows}) > 1 for letter in "ABCD")
    return len(rows) < max(2, moving) or all(row.index != first for row in rows)


def picture(row: MmbenchRow, cells: dict[str, str | bytes | None], source: Source) -> bytes | None:
    cell = row.image
    try:
        if isinstance(cell, str) and 0 < len(cell) <= LONGEST_REFERENCE:
            cell = cells[plain_id(cell)]
        return (base64.b64decode(cell) if isinstance(cell, str) else cell) or None
    except KeyError, binascii.Error:
        raise VisgainError(
            f"{source.path}: the image of {row.index} is neither base64 nor another row's index"
        ) from None


def parse_final_line(reply: str) -> str | None:
    """Return the letter of a last line such as `C`, `**Answer:** (C)` or `\\boxed{C}`."""
    line = reply.strip().splitlines()[-1] if reply.strip() else ""
    line = re.sub(r"[*`$]", "", re.sub(r"\\boxed\{\s*([A-Z])\s*\}", r"\1", line)).strip()
    return match["letter"].upper() if (match := FINAL_LINE.fullmatch(line)) else None


def chosen_letter(reply: str, options: dict[str, str]) -> str | None:
    """VLMEvalKit's reading, as of November 2026. Z is a refusal."""
    if any(refusal in reply for refusal in REFUSALS):
        return "Z"
    if (final_letter := parse_final_line(reply)) in options:
        return final_letter
    tokens = re.sub(r"[.()\[\],:;!*#{}]", " ", reply).split()
    letters = [letter for letter in options if letter in tokens]
    if not letters and "Z" in tokens:
        return "Z"
    if not (letters == ["A"] and len(tokens) > 3):  # there it may be the article
        if len(letters) == 1 and letters[0] in tokens[-4:]:
            return letters[0]
        if (stated := STATED_LETTER.search(reply)) and stated[1].upper() in options:
            return stated[1].upper()
    quoted = [letter for letter, text in options.items() if text.lower() in reply.lower()]
    return quoted[0] if len(quoted) == 1 and len(reply.lower()) <= 2 * sum(map(len, options.values())) else None


def ask_judge(answers: list[Answer], letters: dict[str, str | None], grading: Grading) -> None:
    """Only about questions that could still be right. Where three tries fail the official scorer guesses; we don't."""
    for attempt in range(3):
        lost = {a.truth["first"] for a in answers if letters[a.question.id] not in (None, a.truth["answer"])}
        if not (unread := [a for a in answers if letters[a.question.id] is None and a.truth["first"] not in lost]):
            return
        rubric, texts = grading.rubric(RUBRIC), []
        for answer in unread:
            options = "".join(f"{letter}. {text}\n" for letter, text in answer.truth["options"].items())
            texts.append(fill(rubric, answer.truth["question"], f"There are several options: \n{options}", answer.text))
        replies = grading.judge.ask(texts, "gpt-4o-mini", attempt=attempt, temperature=0.0)
        letters |= {a.question.id: chosen_letter(r, a.truth["options"]) for a, r in zip(unread, replies, strict=True)}


def count(answers: list[Answer], grading: Grading) -> Iterator[Counts]:
    need_labels([answer.truth["answer"] for answer in answers], "only MMBench's server scores the test split")
    letters = {answer.question.id: chosen_letter(answer.text, answer.truth["options"]) for answer in answers}
    if grading.protocol == "official":
        ask_judge(answers, letters, grading)
    missed = {answer.truth["first"] for answer in answers if letters[answer.question.id] != answer.truth["answer"]}
    for answer in answers:
        letter, circular = letters[answer.question.id], 100 * (answer.truth["first"] not in missed)
        right = 100 * (letter == answer.truth["answer"])
        kinds = {f"{level}/{kind}": circular for level, kind in answer.truth["kinds"].items() if kind}
        whole = (
            {"circular": circular, "first_pass": right, **kinds} if answer.question.id == answer.truth["first"] else {}
        )
        yield {**whole, "all_rows": right, "unparsed": letter is None}


BENCHMARK = Benchmark(
    title="MMBench",
    protocols={
        "official": "circular, with VLMEvalKit's parser and then its judge",
        "exact": "circular, with VLMEvalKit's parser and no judge, so an unparsed answer is wrong",
    },
    without_judge="exact",
    hub="lmms-lab-encoder/MMBench",
    hub_files=("en/dev-*.parquet",),
    max_new_tokens=1024,
    read=read,
    count=count,
    reference=lambda truth: truth["answer"],
    headline={"circular": "MMBench circular ↑", "first_pass": "MMBench first pass ↑"},
    answers=AnswerFormat(id_keys=("question_id", "index"), text_keys=("prediction", "text")),
)
