"""Answer files in the benchmarks' official formats: write them, read them, and join them to their questions."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import create_model

from visgain.errors import VisgainError, some_of
from visgain.evaluation.benchmark import Answer, AnswerFormat, Benchmark, Question, load_benchmark
from visgain.evaluation.columns import find_prediction_column, list_unknown_columns
from visgain.evaluation.questions import stored_questions
from visgain.evaluation.reasoning import strip_reasoning
from visgain.evaluation.rows import Id, Row, named, raw_rows, repeats, validate_rows
from visgain.ownership import check_replaceable
from visgain.run import QuestionFolder
from visgain.storage import FORMAT, digest, replacing, write_json, write_json_lines
from visgain.tables import read_facts, scan_table


@dataclass
class AnswerFile:
    path: Path
    rows: list[Any]  # each has an `id`, a `text`, and the `asked` question where the format repeats it
    generation: dict[str, Any]  # how visgain made it; empty for another tool's
    unknown_columns: list[str] | None  # see `list_unknown_columns`


def answer_path(name: str, folder: Path) -> Path:
    path = folder / f"{name}{load_benchmark(name).answers.suffix}"
    check_replaceable(path, path.with_suffix(".generation.json"))
    return path


def export_answers(name: str, questions: QuestionFolder, generated: Path, folder: Path) -> Path:
    """The official file, and beside it what that format has no place for."""
    made, asked = read_facts(generated), read_facts(questions.table)
    if made["questions"].get(name) != asked:
        raise VisgainError(f"{generated} answers other questions than {questions.table}: generate again")
    table = scan_table(generated).filter(benchmark=name).select("id", "text", "hit_limit").collect()
    by_id = {id: rest for id, *rest in table.iter_rows()}
    answers = [Answer(question, *by_id[question.id]) for question in stored_questions(questions)]

    form, path = load_benchmark(name).answers, answer_path(name, folder)
    generation = {
        "model": made["model"],
        "decoding": {**made["decoding"], "max_new_tokens": asked["max_new_tokens"]},
        "images_hash": asked["images_hash"],
        "images_trained_on": asked["images_trained_on"],
        "hit_limit": [answer.question.id for answer in answers if answer.hit_limit],
    }
    with replacing(path) as draft:  # last, since answers with no note beside them are taken for the user's own
        (write_json_lines if form.suffix == ".jsonl" else write_json)(draft, form.write(answers))
        note = {"format": FORMAT, "answers": digest(draft.read_bytes()), **generation}
        if path.exists() and (previous := digest(path.read_bytes())) != note["answers"]:
            note["replaces"] = previous  # which stays if the process is killed here
        write_json(path.with_suffix(".generation.json"), note)
    return path


def read_answer_file(form: AnswerFormat, path: Path) -> AnswerFile:
    raw = list(raw_rows(path))
    records = [row for row in raw if isinstance(row, dict)]
    column = find_prediction_column(records, form.text_keys, path)
    unknown_columns = list_unknown_columns(records, column)
    model = create_model(
        "AnswerRow",
        __base__=Row,
        id=(Id, named(*form.id_keys, **({"default": ""} if form.numbered else {}))),
        text=(str, named(*([column] if column else form.text_keys))),
        asked=(Any, named("question", "prompt", "input", *(["text"] if column == "answer" else []), default=None)),
    )
    rows: list[Any] = list(validate_rows(raw, model, path))
    for number, row in enumerate(rows, 1):
        if not row.id and not row.asked:
            raise VisgainError(f"{path}, row {number}: it has neither {form.id_keys[0]!r} nor 'question'")
        row.id = row.id or str(number)
    if not rows:
        raise VisgainError(f"{path} holds no answers")
    with suppress(OSError, ValueError, KeyError):  # another tool's answers, or ours after an edit
        generation = json.loads(path.with_suffix(".generation.json").read_bytes())
        if generation["answers"] == digest(path.read_bytes()):
            return AnswerFile(path, rows, generation, unknown_columns)
    return AnswerFile(path, rows, {}, unknown_columns)


def join_answers(benchmark: Benchmark, questions: list[Question], files: list[AnswerFile]) -> list[Answer]:
    """In the order of the questions, and without their reasoning."""
    form, known = benchmark.answers, {question.id: question for question in questions}
    given: list[tuple[str, Any]] = []
    hit_limit: dict[str, bool] = {}
    for file in files:
        ids = form.resolve([row.id for row in file.rows], file.path, questions)
        given += zip(ids, file.rows, strict=True)
        if file.unknown_columns and all(
            id in known and has_label(benchmark, known[id], row.text) for id, row in zip(ids, file.rows, strict=True)
        ):
            raise VisgainError(
                f"the column 'answer' of {file.path} holds the labels, so the predictions may be in "
                f"{some_of(file.unknown_columns)}: name their column 'prediction'"
            )
        if file.generation:
            hit_limit |= dict.fromkeys(ids, False) | dict.fromkeys(file.generation["hit_limit"], True)
    rows = dict(given)
    faults = {
        "missing": [id for id in known if id not in rows],
        "repeated": repeats(id for id, _ in given),
        "extra": [id for id in rows if id not in known],
        "given to another question": [id for id, row in given if id in known and not agree(known[id], row.asked)],
    }
    paths = ", ".join(str(file.path) for file in files)
    if found := "; ".join(f"{len(ids):,} {kind} ({some_of(ids)})" for kind, ids in faults.items() if ids):
        raise VisgainError(f"the answers in {paths} do not match the questions: {found}. {form.hint}".strip())
    answers = [
        Answer(question, strip_reasoning(rows[question.id].text), hit_limit.get(question.id)) for question in questions
    ]
    if all(answer.text in (answer.question.prompt, answer.truth.get("question")) for answer in answers):
        raise VisgainError(f"{paths} holds the questions, not answers to them")
    return answers


def has_label(benchmark: Benchmark, question: Question, text: str) -> bool:
    label = benchmark.reference(question.truth)
    return label is not None and label.lower() in text.lower()


def agree(question: Question, asked: Any) -> bool:
    """Tools put their own instructions around a question."""
    expected = normalize_question(question.truth.get("question", ""))
    return not isinstance(asked, str) or expected in normalize_question(asked)


def normalize_question(text: str) -> str:
    return "".join(text.split()).replace("imange", "image")  # POPE's revisions differ in this spelling
