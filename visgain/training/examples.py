"""An arm's kept records in the order of training, prepared ahead of the model."""

import math
import threading
from collections.abc import Iterator
from itertools import chain, groupby
from typing import Any

import cachetools
import numpy as np
import polars as pl

from visgain.loops import batch_by_size, map_ahead
from visgain.models.features import Features, LoadImage
from visgain.models.forward import Row
from visgain.selection.lessons import Lessons

PASSES_AHEAD = {"cpu": 2, "cuda": 8}
SOFT_SHARE = 0.1  # LACING's
RECENT_IMAGES = 32
IMAGE_CHARACTERS = 1000  # about what an image weighs, in sharing out a step


class Examples:
    def __init__(
        self, lessons: Lessons, features: Features, load_image: LoadImage, soft_seed: int | None = None
    ) -> None:
        """With `soft_seed`, the model's soft image stands in for the images of some records."""
        self.lessons, self.features, self.load_image, self.soft_seed = lessons, features, load_image, soft_seed
        self.table = lessons.table.collect()
        text = pl.col("turns").list.eval(pl.element().struct["text"].str.len_bytes()).list.sum()
        images = pl.col("images").list
        self.lengths = self.table.select(text + IMAGE_CHARACTERS * images.len()).to_series().to_numpy()
        self.first_images = self.table.select(images.first().rank("dense").fill_null(0)).to_series().to_numpy()

    def __len__(self) -> int:
        return len(self.table)

    def steps(self, batch_size: int, epochs: int, seed: int) -> list[np.ndarray]:
        """The records of each optimiser step. They do not depend on the number of ranks."""
        orders = (np.random.default_rng([seed, epoch]).permutation(len(self)) for epoch in range(epochs))
        return [order[start : start + batch_size] for order in orders for start in range(0, len(self), batch_size)]

    def share(self, step: np.ndarray, rank: int, ranks: int, most: int) -> list[np.ndarray]:
        """One rank's records of a step, in passes. Every rank gets about the same length, in as many passes."""
        own = step[np.argsort(self.lengths[step], kind="stable")][rank::ranks]
        own = own[np.argsort(self.first_images[own], kind="stable")]  # those of one image then share its prefix
        return np.array_split(own, math.ceil(len(step) / (ranks * most)))

    def passes(
        self, shares: Iterator[list[np.ndarray]], first_step: int, max_tokens: int | None = None
    ) -> Iterator[Iterator[list[Row]]]:
        """For each step's share, the rows of each pass, with their images encoded. `max_tokens` regroups the passes."""
        view_of = cachetools.cached(cachetools.LRUCache(RECENT_IMAGES), condition=threading.Condition())(
            lambda key: self.features.view(key, self.load_image)
        )

        def row_of(step: int, record: dict[str, Any]) -> Row | None:
            if self.is_softened(step, record["position"]):
                return self.lessons.row(record, lambda key: view_of(key).softened())
            return self.lessons.row(record, view_of)

        def prepared(item: tuple[int, np.ndarray]) -> tuple[int, list[Row]]:
            records = self.table[item[1]].iter_rows(named=True)
            return item[0], [row for record in records if (row := row_of(item[0], record))]

        numbered = ((number, records) for number, share in enumerate(shares, first_step) for records in share)
        ready = map_ahead(prepared, numbered, PASSES_AHEAD[self.features.vlm.device.type])
        for _, step in groupby(ready, key=lambda item: item[0]):
            passes: Iterator[list[Row]] = (rows for _, rows in step)
            if max_tokens:
                passes = batch_by_size(chain.from_iterable(passes), max_tokens, lambda row: int(row.targets[-1]))
            yield map(self.encoded, passes)

    def is_softened(self, step: int, position: int) -> bool:
        """The same on any number of ranks, and after a stop."""
        return (
            self.soft_seed is not None and np.random.default_rng([self.soft_seed, step, position]).random() < SOFT_SHARE
        )

    def encoded(self, rows: list[Row]) -> list[Row]:
        self.features.encode(view for row in rows for view in row.shown)
        return rows
