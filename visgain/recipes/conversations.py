"""LLaVA-format records, as the recipes write them."""

import json
import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from visgain.data.records import MARKER
from visgain.evaluation.vocabulary import with_article

DESCRIBE = "Describe the image in detail."
PLANTED = "planted"  # a record's field, which says what is wrong with it
Exchanges = list[tuple[str, str]]


@dataclass
class Mention:
    text: str
    name: str
    present: bool


def llava_record(name: str, image: str | list[str] | None, exchanges: Exchanges) -> dict[str, Any]:
    turns = [
        {"from": who, "value": text} for pair in exchanges for who, text in zip(("human", "gpt"), pair, strict=True)
    ]
    if image is None:
        return {"id": name, "conversations": turns}
    turns[0]["value"] = f"{MARKER}\n" * (1 if isinstance(image, str) else len(image)) + turns[0]["value"]
    return {"id": name, "image": image, "conversations": turns}


def description_record(name: str, image: str, prompt: str, pieces: Sequence[str | Mention]) -> dict[str, Any]:
    """With the place of each object that the description names, and whether the image has it."""
    objects = []
    for number, piece in enumerate(pieces):
        if isinstance(piece, Mention):
            start = len(as_text(pieces[:number]))
            objects.append(
                {"name": piece.name, "present": piece.present, "start": start, "end": start + len(piece.text)}
            )
    return llava_record(name, image, [(prompt, as_text(pieces))]) | {PLANTED: {"objects": objects}}


def as_text(pieces: Sequence[str | Mention]) -> str:
    return "".join(piece.text if isinstance(piece, Mention) else piece for piece in pieces)


def claim(name: str, is_there: bool) -> str:
    return f"The image shows {with_article(name)} near the middle." if is_there else f"The image shows no {name}."


def with_wrong_images(records: list[dict[str, Any]], share: float, rng: random.Random) -> list[dict[str, Any]]:
    """Copies of some records, each with another record's image."""
    images = sorted({record["image"] for record in records})
    planted = []
    for record in rng.sample(records, round(share * len(records)) if len(images) > 1 else 0):
        wrong = next(image for image in rng.sample(images, 2) if image != record["image"])
        marks = record.get(PLANTED, {}) | {"wrong_image": True}
        planted.append(record | {"id": f"wrong-image-{record['id']}", "image": wrong, PLANTED: marks})
    return planted


def write_records(path: Path, records: list[dict[str, Any]]) -> None:
    lines = (json.dumps(record, ensure_ascii=False) for record in records)
    path.write_text("[\n" + ",\n".join(lines) + "\n]\n", encoding="utf-8")
