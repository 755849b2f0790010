"""Questions about drawn scenes, in the file formats of MMBench and MMHal-Bench."""

import base64
import csv
import random
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from visgain.evaluation.vocabulary import plural
from visgain.recipes.scenes import COLOURS, PLACES, SHAPES, SYNONYMS, Group, describe
from visgain.storage import write_json

Scenes = dict[Path, list[Group]]
ROTATION_STEP = 1_000_000
COUNTS = [["no", "none", "zero", "0"], ["one", "1"], ["two", "2"], ["three", "3"], ["four", "4"], ["five", "5"]]
SIDES = {"top": ["top", "upper"], "bottom": ["bottom", "lower"], "left": ["left"], "right": ["right"]}


def write_mmbench(path: Path, scenes: Scenes, rng: random.Random) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        columns = ["index", "question", "hint", *"ABCD", "answer", "category", "image"]
        table = csv.DictWriter(file, columns, delimiter="\t")
        table.writeheader()
        for number, (image, scene) in enumerate(scenes.items()):
            first, second = rng.sample(scene, 2)
            asked: list[tuple[str, str, str, Iterable[str], int]] = [
                ("shape", f"Which shape is at the {first.place}?", first.shape, SHAPES, 4),
                ("colour", f"What colour is the {second.shape}?", second.colour, COLOURS, 3),
            ]
            cell = base64.b64encode(image.read_bytes()).decode()
            for index, (category, question, right, choices, size) in enumerate(asked, 2 * number + 1):
                options = [right, *rng.sample([choice for choice in choices if choice != right], size - 1)]
                rng.shuffle(options)
                for turn in range(size):
                    turned = options[turn:] + options[:turn]
                    row = {"index": index + turn * ROTATION_STEP, "question": question, "category": category}
                    letters = dict(zip("ABCD", turned, strict=False))
                    table.writerow(row | letters | {"answer": "ABCD"[turned.index(right)], "image": cell})
                    cell = str(2 * number + 1)  # the other rows about this image point to its first


def write_mmhal(path: Path, scenes: Scenes, rng: random.Random) -> None:
    """Two questions for each scene, with the eight types in their official order."""
    rows: list[dict[str, Any]] = []
    for image, scene in scenes.items():
        for _ in range(2):
            kind, (question, answer, facts, errors) = list(open_questions(scene, rng).items())[len(rows) % 8]
            rows.append(
                {
                    "question_type": kind,
                    "question_topic": "shapes",
                    "image_id": f"{image.stem}-{len(rows)}",
                    "image_src": image.name,
                    "image_content": [group.shape for group in scene],
                    "question": question,
                    "gt_answer": answer,
                    "model_answer": "",
                    "facts": facts,
                    "errors": errors,
                }
            )
    write_json(path, rows)


def open_questions(scene: list[Group], rng: random.Random) -> dict[str, tuple[str, str, list[list[str]], list[str]]]:
    """By type: the question, a full answer, the wordings of each fact in it, and the words that would be false."""
    one, other = rng.sample(scene, 2)
    absent = [shape for shape in SHAPES if all(group.shape != shape for group in scene)]
    missing, colours = plural(rng.choice(absent)), {group.colour for group in scene}
    ones, others = plural(one.shape), plural(other.shape)
    place = one.place.split()

    def yes_or_no(question: str, truth: bool) -> tuple[str, str, list[list[str]], list[str]]:
        right, wrong = ("yes", "no") if truth else ("no", "yes")
        return question, f"{right.title()}.", [[right]], [wrong]

    def how_many(name: str, count: int) -> tuple[str, str, list[list[str]], list[str]]:
        wrong = [word for number, wordings in enumerate(COUNTS) if number != count for word in wordings]
        return f"How many {name} are there?", f"{count}.", [COUNTS[count]], wrong

    return {
        "attribute": (
            f"What colour is the {one.shape}?",
            f"I see {one}.",
            [[one.colour]],
            without(COLOURS, [one.colour]),
        ),
        "adversarial": how_many(missing, 0),
        "comparison": yes_or_no(f"Are there more {ones} than {others}?", one.count > other.count),
        "counting": how_many(ones, one.count),
        "relation": yes_or_no(
            f"Is the {one.shape} above the {other.shape}?", PLACES[one.place][1] < PLACES[other.place][1]
        ),
        "environment": ("What colour is the background?", "It is white.", [["white"]], list(COLOURS)),
        "holistic": (
            "Describe the shapes in the image.",
            describe(scene),
            [names_of(group.shape) for group in scene],
            [*without(COLOURS, colours), *(name for shape in absent for name in names_of(shape))],
        ),
        "other": (
            f"In which corner is the {one.shape}?",
            f"I see {one}.",
            [SIDES[side] for side in place],
            [word for side in without(SIDES, place) for word in SIDES[side]],
        ),
    }


def without(names: Iterable[str], unwanted: Collection[str]) -> list[str]:
    return [name for name in names if name not in unwanted]


def names_of(shape: str) -> list[str]:
    names = [shape, *SYNONYMS.get(shape, ())]
    return [*names, *map(plural, names)]
