"""What scoring would take, from a small sample that goes through the same steps and leaves nothing in the cache."""

import io
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from visgain.cache import scratch_folder
from visgain.data.examine import Examination, try_first_image
from visgain.data.images import ImageFile
from visgain.data.ingest import ingest_in_place
from visgain.data.inputs import DataFile
from visgain.data.records import parse_record
from visgain.data.references import start_blurring
from visgain.data.shards import Shards, ShardWriter
from visgain.errors import BadRecord, VisgainError
from visgain.loops import progress
from visgain.run import Run
from visgain.settings import Settings
from visgain.storage import tree_bytes
from visgain.tables import scan_table
from visgain.tasks import Task, together
from visgain.workers import ask, open_host, worker_count

# Images, each with all its records. Files differ more in size than in the time that they take.
STORED_IMAGES = 512
SCORED_IMAGES = {"cpu": 12, "cuda": 256}
IMAGE_CHARACTERS = 2000  # roughly what an image costs. It only corrects for a sample that is longer than the rest


@dataclass
class Measurement:
    setup_seconds: float  # quantizing and compiling
    scoring_seconds: float
    score_bytes: int
    feature_bytes: int
    float8_agreement: dict[str, float] | None


def estimate_scoring(settings: Settings) -> dict[str, Any]:
    try_first_image(settings.ingest)
    with open_host(settings.cluster, settings.model) as host, scratch_folder() as scratch:
        device = ask(host, lambda vlm: vlm.device.type)
        examination, run = Examination(settings.ingest), Run(scratch)
        started = time.perf_counter()
        lengths, records = Counter[int](), 0
        for group, length, _ in progress(grouped_entries(examination), "count", "records"):
            lengths[group] += length
            records += 1
        reading = time.perf_counter() - started
        chosen = set(spread(lengths, STORED_IMAGES))
        sample = [entry for group, _, entry in grouped_entries(examination) if group in chosen]

        started, is_blurred = time.perf_counter(), settings.score.reference == "blur"
        ingest_in_place(run, settings.ingest.model_copy(update={"max_rejected": 1}), sample)
        ingesting = time.perf_counter() - started
        shards = [Shards(run.images), blurred_shards(run, settings)] if is_blurred else [Shards(run.images)]
        blurring = time.perf_counter() - started - ingesting
        task, scored_share = scored_sample(run, shards, SCORED_IMAGES[device])
        workers = worker_count(host)
        measured = ask(host, partial(measure, settings, task.carried(), records / workers))

        stored_share = sum(lengths[group] + IMAGE_CHARACTERS for group in chosen) / weight(lengths)
        image_share = len(chosen) / len(lengths)
        blurred = sum(length for _, _, length, *_ in shards[1].index.values()) if is_blurred else 0
        scored_images = task.rows["group"].n_unique() / len(shards[0].index) * image_share
        scores = measured.score_bytes / (scored_share * stored_share)
        pictures = (tree_bytes(run.images) + tree_bytes(run.blurred)) / image_share
        on_workers = blurring / image_share + measured.scoring_seconds / (scored_share * stored_share)
        return {
            "records": records,
            "sampled": len(task.rows),
            "device": device,
            "workers": workers,
            "seconds": reading + ingesting / stored_share + measured.setup_seconds + on_workers / workers,
            "bytes": {
                "run": round(pictures + run.records.stat().st_size / stored_share + scores),
                "cache": round(blurred / image_share + scores),
                "features": round(min(measured.feature_bytes / scored_images, settings.score.feature_budget_gb * 1e9)),
            },
            **({"float8": measured.float8_agreement} if measured.float8_agreement else {}),
        }


def grouped_entries(examination: Examination) -> Iterator[tuple[int, int, tuple[DataFile, Any]]]:
    """Each entry, with a number for its first image and the length of its text. No image is read."""
    for position, (file, entry) in enumerate(examination.entries()):
        try:
            record = parse_record(entry)
        except BadRecord, UnicodeEncodeError, RecursionError:
            yield hash(position), 0, (file, entry)
            continue
        if not record.images:  # it costs next to nothing, so it goes with any other
            yield hash(position // STORED_IMAGES), 0, (file, entry)
            continue
        length = sum(len(turn["text"]) for turn in record.turns)
        yield hash((file.locator.directory, record.images[0])), length, (file, entry)


def spread(lengths: dict[Any, int], count: int) -> list[Any]:
    """Groups at even steps from the shortest to the longest, which stand for the rest better than random ones."""
    in_order = sorted(lengths, key=lengths.__getitem__)
    count = min(count, len(in_order))
    return [in_order[index] for index in ((np.arange(count) + 0.5) * len(in_order) / count).astype(int)]


def weight(lengths: dict[Any, int]) -> int:
    return sum(lengths.values()) + IMAGE_CHARACTERS * len(lengths)


def blurred_shards(run: Run, settings: Settings) -> Shards:
    images = Shards(run.images)
    task = Task(pl.DataFrame({"key": list(images.index)}), [images])
    with ShardWriter(run.blurred) as shards:
        for row in start_blurring(settings.blur.exact, None, 1)(task):
            shards.add(ImageFile(row["key"], row["png"], "png", images.size(row["key"])))
    return Shards(run.blurred)


def scored_sample(run: Run, shards: list[Shards], count: int) -> tuple[Task, float]:
    """Some of the run's records, and their share of its work."""
    text = pl.col("turns").list.eval(pl.element().struct["text"].str.len_chars()).list.sum()
    records = scan_table(run.records).filter(pl.col("key").is_first_distinct(), pl.col("images").list.len() > 0)
    rows = records.select("key", "turns", "images", row="position", group=pl.col("images").list.first(), length=text)
    table = rows.collect()
    lengths = dict(table.group_by("group", maintain_order=True).agg(pl.sum("length")).iter_rows())
    if not lengths:
        raise VisgainError("no record of the sample has an image that can be read: see `visgain check`")
    chosen = {group: lengths[group] for group in spread(lengths, count)}
    return Task(together(table.filter(pl.col("group").is_in(list(chosen)))), shards), weight(chosen) / weight(lengths)


def measure(settings: Settings, task: Task, record_count: float, vlm: Any) -> Measurement:
    """Score `task` as a worker would within a job of `record_count` records."""
    from visgain.models.features import Features
    from visgain.scoring.results import SCORE_SCHEMA
    from visgain.scoring.score import optimize_scorer, scoring_with

    with scratch_folder() as scratch:
        features = Features(vlm, budget_gb=1e6 * bool(settings.score.feature_budget_gb))  # so that all are weighed
        features.folder = scratch
        work = scoring_with(settings.score, features, record_count)
        bfloat16_rows = list(work(task)) if settings.model.dtype == "float8" else None
        started = time.perf_counter()
        optimize_scorer(vlm, settings, record_count)
        setup_seconds = time.perf_counter() - started
        list(work(replace(task, rows=task.rows.head(1))))  # a first pass is slow, and a long run hardly feels that
        for path in scratch.iterdir():
            path.unlink()
        started = time.perf_counter()
        rows = list(progress(work(task), "sample", "records", len(task.rows)))
        scoring_seconds = time.perf_counter() - started
        table = pl.DataFrame(rows, SCORE_SCHEMA)
        return Measurement(
            setup_seconds=setup_seconds,
            scoring_seconds=scoring_seconds,
            score_bytes=parquet_bytes(table) - parquet_bytes(table.clear(1)),
            feature_bytes=tree_bytes(scratch),
            float8_agreement=compute_agreement(rows, bfloat16_rows) if bfloat16_rows else None,
        )


def compute_agreement(rows: list[dict[str, Any]], expected_rows: list[dict[str, Any]]) -> dict[str, float]:
    """Compare two scorings of the same records, each in any order."""
    schema: dict[str, Any] = {"key": pl.String, "vig": pl.Float64, "gains": pl.List(pl.Float32)}
    joined = pl.DataFrame(rows, schema).join(pl.DataFrame(expected_rows, schema), "key").drop_nulls("vig")
    gains, expected_gains = pl.col("gains").explode(), pl.col("gains_right").explode()
    return joined.select(
        mean_gain_difference=(gains - expected_gains).abs().mean(),
        sign_change_fraction=((gains < 0) != (expected_gains < 0)).mean(),
        rank_correlation=pl.corr("vig", "vig_right", method="spearman"),
    ).row(0, named=True)


def parquet_bytes(table: pl.DataFrame) -> int:
    table.write_parquet(file := io.BytesIO())
    return file.tell()
