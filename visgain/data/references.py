"""The reference that stands in for each distinct image in the second pass."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import polars as pl

from visgain.chunks import open_chunks
from visgain.data.blur import blur_to_png
from visgain.data.images import ImageFile
from visgain.data.shards import INDEX, Shards, ShardWriter
from visgain.loops import map_ahead, progress
from visgain.parts import PART_ROWS
from visgain.run import Run
from visgain.settings import Settings
from visgain.storage import code_fingerprint, fingerprint, replacing
from visgain.tables import scan_table
from visgain.tasks import Task
from visgain.workers import Work, open_host, work_through

TASK_IMAGES = {"cpu": 512}


def blur_images(run: Run, settings: Settings) -> dict[str, int]:
    wanted = scan_table(run.images / INDEX).select("key", "width", "height")
    with replacing(run.blurred) as draft, ShardWriter(draft) as shards:
        if settings.score.reference == "blur":  # grey needs nothing stored
            for image in blurred_images(run, wanted, settings):
                shards.add(image)
    return {"references": len(shards.rows), "bytes": sum(row[3] for row in shards.rows.values())}


def blurred_images(run: Run, wanted: pl.LazyFrame, settings: Settings) -> Iterator[ImageFile]:
    exact = settings.blur.exact
    made_by = fingerprint(exact, code_fingerprint("data/blur.py", "data/images.py"))
    with open_chunks("blurs", made_by, {"png": pl.Binary}, "at full size" if exact else "small") as chunks:
        pending = chunks.missing(wanted).collect().sort("row").select("key", group="key", images=pl.concat_list("key"))
        if len(pending):
            tasks = (Task(rows, [Shards(run.images, rows["key"])]) for rows in pending.iter_slices(PART_ROWS))
            with open_host(settings.cluster, None) as host:
                rows = work_through(host, partial(start_blurring, exact), tasks, len(pending), TASK_IMAGES)
                chunks.save(progress(rows, "blur", "images", len(pending)))
        for batch in chunks.found(wanted).collect_batches(chunk_size=64):
            for key, width, height, png, _ in batch.iter_rows():
                yield ImageFile(key, png, "png", (width, height))


def start_blurring(exact: bool, model: None, workers: int) -> Work:
    def blur_task(task: Task) -> Iterator[dict[str, Any]]:
        [images] = task.shards
        return map_ahead(lambda key: {"key": key, "png": blur_to_png(images.image(key), exact)}, task.rows["key"])

    return blur_task
