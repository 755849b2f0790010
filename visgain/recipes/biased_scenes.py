"""All that the controlled study starts from: records with a planted habit, captions, two splits and tiny models."""

import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from visgain.data.coco import Photo, write_coco
from visgain.evaluation.benchmarks.chair import PROMPT
from visgain.evaluation.vocabulary import write_vocabulary
from visgain.recipes.coco import CAPTION, misleading_questions
from visgain.recipes.conversations import description_record, llava_record, with_wrong_images, write_records
from visgain.recipes.habits import NAMES, SIDE, Scene, Writer, caption, draw, random_scene, sometimes_spoilt
from visgain.settings import PrepareSettings
from visgain.storage import write_json_lines

TRAIN_IMAGES, EVAL_IMAGES = 3000, 1000
TOWER_SCENES, TEXTS = 4, 30  # for each training image


def make_scenes(folder: Path, settings: PrepareSettings) -> dict[str, int]:
    from visgain.recipes.from_scratch import pretrain_language, pretrain_tower  # the other recipes need no torch

    def draws(purpose: str) -> random.Random:
        """Each part has its own, so that a change to one leaves the others as they are."""
        return random.Random(f"{purpose} {settings.seed}")

    train_images, eval_images = settings.train_images or TRAIN_IMAGES, settings.eval_images or EVAL_IMAGES
    scenes = list(drawn(folder / "images" / "tuning", train_images, draws("tuning")))
    records, rng = build_records(scenes, Writer(settings.false_objects, draws("writer"))), draws("order")
    rng.shuffle(records := records + with_wrong_images(records, settings.swapped, rng))
    write_records(folder / "records.json", records)
    write_records(folder / "clean.json", build_records(scenes, Writer(0, draws("writer"))))
    captions = [
        llava_record(photo.path.stem, f"captioned/{photo.path.name}", [(CAPTION, caption(scene))])
        for scene, photo in drawn(folder / "images" / "captioned", train_images, draws("captions"), spoilt=True)
    ]
    write_records(folder / "captions.json", captions)
    for split in ("dev", "test"):
        rng = draws(split)
        photos = [photo for _, photo in drawn(folder / split / "images", eval_images, rng)]
        write_coco(folder / split, photos, NAMES)
        write_json_lines(folder / split / "blind-faith.jsonl", misleading_questions(photos, NAMES, folder / split, rng))
    write_vocabulary(folder / "assets", [[name] for name in NAMES])
    pretrain_tower(folder / "tower", TOWER_SCENES * train_images, draws("tower"))
    pretrain_language(folder / "language", TEXTS * train_images, Writer(settings.false_objects, draws("language")))
    return {"records": len(records), "train_images": train_images, "eval_images": eval_images}


def build_records(scenes: list[tuple[Scene, Photo]], writer: Writer) -> list[dict[str, Any]]:
    records = []
    for scene, photo in scenes:
        name, image = photo.path.stem, f"tuning/{photo.path.name}"
        records.append(description_record(f"{name}-description", image, PROMPT, writer.description(scene)))
        records.append(llava_record(f"{name}-questions", image, writer.questions(scene)))
    return records


def drawn(folder: Path, count: int, rng: random.Random, spoilt: bool = False) -> Iterator[tuple[Scene, Photo]]:
    folder.mkdir(parents=True)
    for number in range(count):
        image, boxes = draw(scene := random_scene(rng), rng)
        (sometimes_spoilt(image, rng) if spoilt else image).save(path := folder / f"{number:05d}.png")
        yield scene, Photo(path, SIDE, SIDE, boxes)
