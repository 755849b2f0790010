"""Read a benchmark's questions, and store them with their images for generation."""

import json
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import polars as pl

from visgain.data.shards import ShardWriter
from visgain.errors import VisgainError, some_of
from visgain.evaluation.benchmark import Question, load_benchmark
from visgain.evaluation.rows import repeats
from visgain.evaluation.source import Source
from visgain.loops import map_ahead, progress
from visgain.run import QuestionFolder
from visgain.storage import fingerprint, replacing
from visgain.tables import scan_table, write_table

QUESTION_SCHEMA: dict[str, Any] = dict.fromkeys(("id", "prompt", "image", "image_name", "group", "truth"), pl.String)


def read_questions(name: str, source: Source) -> Iterator[Question]:
    """One at a time, since each may hold an image."""
    questions, ids = load_benchmark(name).read(source), []
    for question in sampled(questions, source) if source.settings.sample else questions:
        ids.append(question.id)
        yield question
    if repeated := repeats(ids):
        raise VisgainError(f"{source.path} repeats {len(repeated):,} question ids: {some_of(repeated)}")
    if not ids:
        raise VisgainError(f"{source.path} holds no questions for {name}")


def sampled(questions: Iterable[Question], source: Source) -> list[Question]:
    """Whole groups, so that a question keeps its rotations."""
    chosen: dict[str, list[Question]] = defaultdict(list)
    for question in questions:
        chosen[fingerprint(source.settings.seed, question.group)].append(question)
        if len(chosen) > (source.settings.sample or 0):
            del chosen[max(chosen)]
    return [question for group in chosen.values() for question in group]


def without_image(question: Question) -> Question:
    return replace(question, image=question.image_name)


def data_hash(questions: list[Question]) -> str:
    """Of the ids, prompts and labels, so that it does not change with the way in which a file is saved."""
    return fingerprint(sorted((question.id, question.prompt, question.truth) for question in questions))


def store_questions(name: str, source: Source, folder: Path, trained_images: Container[str] = ()) -> dict[str, Any]:
    """Unlike those in `source.trained_on`, the images in `trained_images` are counted but never left out."""
    trained_images = trained_images or source.trained_on
    questions: list[Question] = []
    keys: dict[str | None, str | None] = {None: None}

    def new_images() -> Iterator[Any]:
        for question in read_questions(name, source):
            if question.image is None and not question.truth.get("text_only"):
                raise VisgainError(f"{source.path} gives no image for question {question.id}")
            questions.append(without_image(question))
            if question.image_name not in keys:
                keys[question.image_name] = None
                yield question

    with replacing(folder) as draft:
        stored = QuestionFolder(draft)
        with ShardWriter(stored.images) as shards:
            images = map_ahead(lambda asked: (asked.image_name, source.image(asked.image, asked.id)), new_images())
            for image_name, image in progress(images, name, "images"):
                shards.add(image)
                keys[image_name] = image.key
        rows = [(q.id, q.prompt, keys[q.image_name], q.image_name, q.group, json.dumps(q.truth)) for q in questions]
        counts = {
            "questions": len(rows),
            "images": len(shards.rows),
            "images_trained_on": sum(key in trained_images for key in shards.rows) if trained_images else None,
        }
        write_table(
            pl.DataFrame(rows, QUESTION_SCHEMA, orient="row"),
            stored.table,
            max_new_tokens=source.settings.max_new_tokens or load_benchmark(name).max_new_tokens,
            images_hash=fingerprint(sorted(shards.rows)),
            images_trained_on=counts["images_trained_on"],
            contents=fingerprint(rows),
        )
    return counts


def stored_questions(folder: QuestionFolder) -> list[Question]:
    rows = scan_table(folder.table).select("id", "prompt", "image_name", "truth", "group").collect().iter_rows()
    return [Question(id, prompt, image, json.loads(truth), group) for id, prompt, image, truth, group in rows]
