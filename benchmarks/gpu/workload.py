"""Records with the statistics of the LLaVA-1.5 mix, about generated JPEGs of a photograph's size."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.random_llava import word
from visgain.loops import map_ahead
from visgain.storage import write_json

RECORDS_PER_IMAGE = 1.79
MEAN_TEXT_TOKENS = 200  # half of them the answer
IMAGE_SIZE = 640, 480
QUESTION_TOKENS = 16  # in generation


@dataclass
class Record:
    image: Path
    question: str
    answer: str


class Workload:
    """Every image is distinct, and its records are far apart in the file."""

    def __init__(self, directory: Path, record_count: int, vocabulary_size: int) -> None:
        self.directory = directory
        self.rng = np.random.default_rng(0)
        self.vocabulary_size = vocabulary_size
        directory.mkdir(parents=True)
        image_count = round(record_count / RECORDS_PER_IMAGE)
        grain = self.rng.integers(0, 48, (*IMAGE_SIZE[::-1], 3), np.uint8)  # gives a file of about 130 kB
        self.images = list(map_ahead(partial(write_image, directory, grain), range(image_count)))
        indices = [*range(image_count), *self.rng.integers(0, image_count, record_count - image_count)]
        self.records = []
        for index in self.rng.permutation(indices):
            length = int(np.clip(self.rng.gamma(3, MEAN_TEXT_TOKENS / 3), 8, 1400)) // 2
            self.records.append(Record(self.images[index], self.sample_text(length), self.sample_text(length)))

    def sample_text(self, token_count: int) -> str:
        return " ".join(map(word, self.rng.integers(0, self.vocabulary_size, token_count).tolist()))

    def sample_questions(self, count: int) -> list[Record]:
        return [Record(image, self.sample_text(QUESTION_TOKENS), "") for image in self.images[:count]]

    def write_records(self, records: list[Record]) -> Path:
        def format_record(record: Record) -> dict[str, Any]:
            turns = [{"from": "human", "value": f"<image>{record.question}"}, {"from": "gpt", "value": record.answer}]
            return {"image": record.image.name, "conversations": turns}

        path = self.directory / "records.json"
        write_json(path, list(map(format_record, records)))
        return path

    def write_questions(self, questions: list[Record]) -> Path:
        """In POPE's format."""
        path = self.directory / "questions.json"
        write_json(path, [{"image": row.image.name, "text": row.question, "label": "no"} for row in questions])
        return path


def write_image(directory: Path, grain: np.ndarray, index: int) -> Path:
    blocks = np.random.default_rng(index).integers(0, 208, (6, 8, 3), np.uint8)
    smooth = Image.fromarray(blocks).resize(IMAGE_SIZE, Image.Resampling.BILINEAR)
    path = directory / f"{index}.jpg"
    Image.fromarray(np.asarray(smooth) + grain).save(path, quality=92)
    return path
