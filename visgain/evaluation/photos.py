"""Labelled photographs from COCO-format annotations, for the benchmarks that have no fixed list of images."""

import random
from pathlib import Path

from visgain.data.coco import Photo, read_labels
from visgain.data.images import read_image_file
from visgain.errors import VisgainError, some_of
from visgain.evaluation.source import Source

SAMPLE = 500


def read_photos(source: Source) -> tuple[dict[str, Photo], list[str]]:
    """The photographs by their id, and all classes. A training split is read only where it is needed."""
    files = source.matches("instances_*.json", "annotations/instances_*.json")
    if source.path.is_file():
        files = [source.path]
    files = files or source.files("*.json", "annotations/*.json")
    captions = [path.with_name(path.name.replace("instances_", "captions_", 1)) for path in files]
    files = list(dict.fromkeys([*files, *filter(Path.is_file, captions)]))

    photos: dict[str, Photo] = {}
    classes: set[str] = set()
    for training in (False, True):
        if photos and photos.keys() >= set(source.answered or ()):
            break
        for path in (path for path in files if ("train" in path.name) == training):
            labelled, named = read_labels(path)
            classes |= named
            for id, photo in labelled.items():
                merge(photos.setdefault(id, Photo(photo.path, photo.width, photo.height)), photo, path)
    if not classes:
        raise VisgainError(f"{source.path} holds neither the benchmark's own files nor COCO-format object annotations")
    return photos, sorted(classes)


def merge(known: Photo, photo: Photo, origin: Path) -> None:
    if not known.path.name.endswith(photo.path.name):  # COCO's 2014 names have a prefix, and those of 2017 none
        raise VisgainError(f"{origin} gives {photo.path} the id that another file gives {known.path}: name one file")
    known.boxes += photo.boxes
    known.captions += photo.captions


def choose_photos(source: Source, photos: dict[str, Photo]) -> dict[str, Photo]:
    """A sample that depends on the seed and the ids, not on the order of a file or a folder."""
    chosen, found = {}, 0
    for id in random.Random(source.settings.seed).sample(sorted(photos), len(photos)):
        if path := source.image_path(photos[id].path.as_posix()):
            found += 1
            if not source.trained_on or read_image_file(path).key not in source.trained_on:  # whatever it is called
                chosen[id] = photos[id]
        if len(chosen) == (source.settings.sample or SAMPLE):
            break
    if not found:
        raise source.missing_image(photos[min(photos)].path.as_posix())
    if not chosen:
        raise VisgainError(f"every image in {source.path} is in the training data: hold some out")
    return chosen


def asked_ids(source: Source, photos: dict[str, Photo]) -> list[str]:
    if source.answered is None:
        return list(choose_photos(source, photos))
    if unknown := [id for id in source.answered if id not in photos]:
        raise VisgainError(f"{len(unknown):,} extra answers, about images that {source.path} lacks: {some_of(unknown)}")
    return list(dict.fromkeys(source.answered))
