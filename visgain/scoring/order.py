"""The order of scoring: records that share an image come together, so that it is encoded once, by one worker."""

from collections.abc import Iterator
from pathlib import Path

import polars as pl
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from visgain.data.shards import Shards
from visgain.parts import height, part_count, split
from visgain.run import Run
from visgain.settings import Reference
from visgain.tasks import Task, image_keys, together


def scoring_tasks(run: Run, pending: pl.LazyFrame, reference: Reference, scratch: Path) -> Iterator[Task]:
    """Only one task's records, and its part of the shards' index, are in memory at a time."""
    several = pending.select("images").filter(pl.col("images").list.len() > 1).collect(engine="streaming")
    first_image = pl.col("images").list.first()
    grouped = pending.with_columns(group=pl.coalesce(first_image.replace(*linked_images(several)), "key"))
    folders = [run.images, run.blurred] if reference == "blur" else [run.images]
    count = part_count(height(pending))
    for rows in split(grouped, pl.col("group").hash() % count, count, scratch):
        yield Task(together(rows), [Shards(folder, image_keys(rows)) for folder in folders])


def linked_images(records: pl.DataFrame) -> tuple[pl.Series, pl.Series]:
    """Each image of these records, and one that stands for all that they link it to."""
    links = records.select(first=pl.col("images").list.first(), other="images").explode("other")
    images = links["other"].unique().sort()
    if links.is_empty():
        return images, images
    ends = [images.search_sorted(links[name]).to_numpy() for name in ("first", "other")]
    components = connected_components(coo_array(([True] * len(links), ends), (len(images),) * 2), directed=False)[1]
    table = pl.DataFrame({"image": images, "component": components})
    return images, table.select(pl.first("image").over("component")).to_series()
