"""How well VIG finds the faults that a recipe planted, beside plain loss and an image-text similarity."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl

from visgain.analysis.charts import draw_planted, save_analysis
from visgain.analysis.similarity import similarities
from visgain.data.records import MARKER
from visgain.data.shards import Shards
from visgain.errors import VisgainError
from visgain.evaluation.counts import ratio, with_interval
from visgain.evaluation.vocabulary import with_article
from visgain.models.loading import pick_device
from visgain.recipes.conversations import PLANTED
from visgain.run import Run
from visgain.settings import GradeSettings, Settings, model_named
from visgain.tables import scan_table

TOKEN_COLUMNS = "gains", "losses", "token_turns", "starts", "ends"
SIDES: Any = "left", "right"
# Each is turned so that higher means more suspect.
SIGNS = {"VIG": -pl.col("gain"), "Plain loss": pl.col("loss"), "Similarity": -pl.col("cosine")}
# What is looked for, among which rows, and the column that marks it.
FAULTS = {
    "Wrong image, descriptions": (pl.col("kind") == "description", "wrong_image"),
    "Wrong image, other records": (pl.col("kind") == "other", "wrong_image"),
    "False object, descriptions": ((pl.col("kind") == "description") & ~pl.col("wrong_image"), "false_object"),
    "False object, its own tokens": ((pl.col("kind") == "object") & ~pl.col("wrong_image"), "false_object"),
}


def analyse_planted(run: Run, name: str, settings: Settings) -> dict[str, Any]:
    own, load_image = settings.analyse.planted[name], Shards(run.images).image
    records = sampled_records(run, own.sample, settings.grade.seed)
    table = pl.DataFrame(row for record in records.iter_rows(named=True) for row in suspects(record))
    device = pick_device(settings.model)[0]
    table = table.with_columns(similarities(table, load_image, model_named(own.similarity), device))
    by_fault = {
        fault: detection(rows, column, settings.grade)
        for fault, (among, column) in FAULTS.items()
        if (rows := table.filter(among))[column].n_unique() == 2
    }
    if not by_fault:
        raise VisgainError(
            f"analyse.planted needs both faulty and sound records among the {len(records):,} that it drew: "
            "set `swapped` or `false_objects` under prepare, or raise its `sample`"
        )
    save_analysis(run, "planted", name, by_fault, draw_planted)
    return {fault: {sign: each["value"] for sign, each in own["auroc"].items()} for fault, own in by_fault.items()}


def sampled_records(run: Run, count: int, seed: int) -> pl.DataFrame:
    """Of those with one image."""
    records = scan_table(run.records).filter(pl.col("images").list.len() == 1)
    scores = scan_table(run.scores).filter(pl.col("vig").is_not_null())
    positions = scores.join(records, "position", how="semi").select("position").sort("position").collect()["position"]
    drawn = pl.col("position").is_in(np.random.default_rng(seed).permutation(positions.to_numpy())[:count])
    gains = scores.filter(drawn).select("position", *TOKEN_COLUMNS)
    return records.filter(drawn).join(gains, "position", maintain_order="left").collect()


def suspects(record: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """A row for the record, with means over its tokens, and one for each object that it names, with sums."""
    [image], marks = record["images"], json.loads(record["entry"]).get(PLANTED) or {}
    gains, losses, turns, starts, ends = (np.array(record[name]) for name in TOKEN_COLUMNS)
    objects = marks.get("objects", [])
    shared = {"position": record["position"], "image": image, "wrong_image": marks.get("wrong_image", False)}
    said = [turn["text"] for turn in record["turns"] if turn["role"] == "assistant" or not objects]
    yield shared | {
        "kind": "description" if objects else "other",
        "false_object": not all(each["present"] for each in objects),
        "gain": float(gains.mean()),
        "loss": float(losses.mean()),
        "text": " ".join(said).replace(MARKER, ""),
    }
    for each in objects:
        inside = (turns == turns[0]) & (starts < each["end"]) & (ends > each["start"])
        yield shared | {
            "kind": "object",
            "false_object": not each["present"],
            "gain": float(gains[inside].sum()),
            "loss": float(losses[inside].sum()),
            "text": f"This is a photo of {with_article(each['name'])}.",
        }


def detection(rows: pl.DataFrame, column: str, settings: GradeSettings) -> dict[str, Any]:
    """The intervals come from resampling records."""
    is_faulty, owners = rows[column].to_numpy(), rows["position"].rank("dense").to_numpy() - 1
    count = int(owners.max()) + 1
    drawn = np.random.default_rng(settings.seed).multinomial(count, np.full(count, 1 / count), settings.resamples)
    weights = np.vstack([np.ones(count), drawn])[:, owners]
    areas = {
        sign: with_interval(auroc(own.to_numpy(), is_faulty, weights))
        for sign, own in rows.select(**SIGNS).to_dict().items()
    }
    return {"faulty": int(is_faulty.sum()), "total": len(rows), "auroc": areas}


def auroc(suspicion: np.ndarray, is_faulty: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """For each row of weights, the chance that a faulty item is more suspect than a sound one. A tie counts half."""
    order = np.argsort(sound := suspicion[~is_faulty])
    below = np.pad(weights[:, ~is_faulty][:, order].cumsum(1), ((0, 0), (1, 0)))
    beaten = sum(below[:, np.searchsorted(sound[order], suspicion[is_faulty], side)] for side in SIDES) / 2
    faulty = weights[:, is_faulty]
    return ratio((faulty * beaten).sum(1), faulty.sum(1) * below[:, -1], np.nan)
