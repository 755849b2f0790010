"""Questions like POPE's from any COCO-format annotations, with absent objects chosen in its three ways."""

import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import count
from typing import Any

from visgain.data.coco import Photo
from visgain.evaluation.photos import choose_photos, read_photos
from visgain.evaluation.source import Source
from visgain.evaluation.vocabulary import with_article

SPLITS = ("adversarial", "random", "popular")  # in the order of LLaVA's ids
PER_IMAGE = 3  # present objects, and in each split as many absent ones


def is_there(name: str) -> str:
    return f"Is there {with_article(name)} in the image?"


def co_occurrences(photos: Iterable[Photo]) -> dict[str, Counter[str]]:
    together: dict[str, Counter[str]] = defaultdict(Counter)
    for objects in (photo.objects for photo in photos):
        for name in objects:
            together[name].update(objects)
    return together


def object_questions(source: Source) -> Iterator[dict[str, Any]]:
    """All photographs, asked about or not, say which objects are popular and which occur together."""
    photos, classes = read_photos(source)
    popularity = Counter(name for photo in photos.values() for name in photo.objects)
    together = co_occurrences(photos.values())

    rng, ids = random.Random(source.settings.seed), {split: count(1) for split in SPLITS}
    for photo in choose_photos(source, photos).values():
        absent = sorted(set(classes) - set(photo.objects), key=lambda name: (-popularity[name], name))
        present = rng.sample(photo.objects, min(PER_IMAGE, len(photo.objects), len(absent)))
        companions: list[str] = []
        for name in present:
            companions.append(
                max((other for other in absent if other not in companions), key=together[name].__getitem__)
            )
        negatives = (companions, rng.sample(absent, len(present)), absent[: len(present)])
        for split, names in zip(SPLITS, negatives, strict=True):
            for name in present + names:
                yield {
                    "question_id": next(ids[split]),
                    "image": photo.path.as_posix(),
                    "text": is_there(name),
                    "label": "yes" if name in present else "no",
                    "category": split,
                }
