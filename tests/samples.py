"""Small records and pictures for tests."""

import io
import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from PIL import Image
from polars.testing import assert_frame_equal

SHARED = Path(__file__).parents[2] / "shared"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the reference data in ../shared is absent")


def picture(seed, size=(60, 44)):
    blocks = np.random.default_rng(seed).integers(0, 256, (4, 5, 3), np.uint8)
    return Image.fromarray(blocks).resize(size, Image.Resampling.BICUBIC)


def png(seed):
    file = io.BytesIO()
    picture(seed).save(file, "PNG")
    return file.getvalue()


def parquet(table):
    file = io.BytesIO()
    pl.DataFrame(table).write_parquet(file)
    return file.getvalue()


def record(image, *texts, **fields):
    turns = [{"from": "gpt" if index % 2 else "human", "value": text} for index, text in enumerate(texts)]
    return {**({"image": image} if image else {}), "conversations": turns, **fields}


def write_json(path, value):
    path.write_text(json.dumps(value), encoding="utf-8")
    return path


def write_lines(path, values):
    path.write_text("".join(json.dumps(value) + "\n" for value in values), encoding="utf-8")
    return path


def read_lines(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def values(result):
    return {name: metric["value"] for name, metric in result["metrics"].items()}


def rows(path):
    return pl.read_parquet(path, glob=False).to_dicts()


def essentials(run):
    return [(row["position"], row["id"], row["turns"], row["images"]) for row in rows(run.records)]


def many(images, count, per_image=3):
    """Records of many lengths. Those about one image are far apart, and some have no image or two."""
    distinct = count // per_image
    for number in range(distinct):
        picture(100 + number, (30 + number % 20, 40)).save(images / f"{number}.png")
    shown = [f"{number % distinct}.png" for number in range(count)]
    shown[5::11], shown[7::13] = [None] * len(shown[5::11]), [[name, "0.png"] for name in shown[7::13]]
    return [
        record(name, f"What is {n}?", "A red circle. " * (1 + n % 4) + "Yes.", id=n) for n, name in enumerate(shown)
    ]


def assert_same_scores(actual, expected):
    assert_frame_equal(*(pl.read_parquet(run.scores, glob=False) for run in (actual, expected)), abs_tol=1e-4)


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def cut_short(data):
    return data[:-9]


def with_a_bit_flipped(data):
    middle = len(data) // 2
    return data[:middle] + bytes([data[middle] ^ 64]) + data[middle + 1 :]


DAMAGES = [cut_short, with_a_bit_flipped]
MIXED = [
    record("a.png", "<image>\nDescribe the image in detail.", "A red circle and two blue squares.", id="first"),
    record("b.png", "What colour is it?\n<image>", "Red", "How many?", "2", "Red", "Red", id=7),
    record(None, "What is the capital of France?", "Paris.", id=7),
    record("a.png", "<image>\nDescribe the image in detail.", "A red circle and a green star."),
    record(["a.png", "c.png"], "<image>\n<image>\nWhich is red?", "The first."),
    record(["c.png", "b.png"], "<image>\nWhat is it?", "A star.", "And <image> this?", "Un ours 🐻, 棕熊."),
    record("c.png", "Hello", "Hello.", "<image>\nIs there a circle?", "No."),
    record("a.png", "<image>\nDescribe the image in detail.", "A red circle and two blue squares.", id="again"),
    record("b.png", "<image>\nDescribe it.", "The image shows a green star at the top left. " * 6),
]
