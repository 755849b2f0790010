"""Rows to work on, with the images that they show, in a form that can be cut up and sent to another machine."""

from collections.abc import Iterator
from dataclasses import dataclass

import polars as pl

from visgain.data.shards import Shards


@dataclass
class Task:
    rows: pl.DataFrame  # with the columns `images` and `group`. The rows of a group lie together
    shards: list[Shards]

    def cut(self, size: int) -> Iterator[Task]:
        """Into tasks of about `size` rows, with no group parted."""
        piece = pl.col("place").first().over("group") // size
        for _, rows in self.rows.with_row_index("place").group_by(piece=piece, maintain_order=True):
            yield Task(rows.drop("place"), self.shards)

    def carried(self) -> Task:
        """With its images' bytes in it, so that a worker needs no file of the run."""
        keys = image_keys(self.rows).to_list()
        return Task(self.rows, [shards.carrying(keys) for shards in self.shards])


def image_keys(rows: pl.DataFrame) -> pl.Series:
    return rows["images"].explode().drop_nulls().unique()


def together(rows: pl.DataFrame) -> pl.DataFrame:
    """Each group where its first `row` was, and within it those with the same images next to each other."""
    return rows.sort(pl.min("row").over("group"), pl.col("images").list.join(""), "row")
