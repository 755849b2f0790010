"""What an arm keeps, counted by source, by answer length, by yes or no, and by the reason for each removal."""

from typing import Any

import polars as pl

from visgain.run import Run
from visgain.selection.answer_tokens import compute_start_offsets, read_verdicts
from visgain.selection.ranking import LENGTH_LIMITS, classify_length
from visgain.selection.records import scan_selection
from visgain.tables import scan_table

LENGTH_LABELS = [
    *(f"{low + 1} to {high}" for low, high in zip((0, *LENGTH_LIMITS), LENGTH_LIMITS, strict=False)),
    f"over {LENGTH_LIMITS[-1]}",
]
COUNTS = {
    "records_total": pl.len(),
    "records_kept": pl.sum("kept"),
    "tokens_total": pl.sum("tokens"),
    "tokens_active": pl.sum("active_tokens"),
}


def read_record_sizes(run: Run) -> pl.DataFrame:
    """Return `position`, `vig`, the count of answer `tokens` and `source` for each row of the scores."""
    scores = scan_table(run.scores).select("position", "vig", tokens=pl.col("stops").list.len().cast(pl.Int64))
    sources = scan_table(run.records).select("position", "source").collect()
    return scores.collect(engine="streaming").join(sources, "position", maintain_order="left")


def read_decisions(run: Run, arm: str) -> pl.DataFrame:
    """Return `kept`, `active_tokens` and the selection's `source` for each row of the scores."""
    masks = scan_table(run.mask(arm)).select("position", active_tokens=pl.col("active").list.sum().cast(pl.Int64))
    selection = scan_table(run.selection(arm)).select("position", "kept", "source").collect()
    decisions = selection.join(masks.collect(engine="streaming"), "position", "left", maintain_order="left")
    return decisions.select("kept", pl.col("active_tokens").fill_null(0), "source")


def read_verdict_flags(run: Run, arm: str, verdicts: pl.DataFrame) -> pl.DataFrame:
    """Return those of `verdicts` that are in kept records, with `active`: whether the yes or no carries loss."""
    masks = scan_table(run.mask(arm)).drop_nulls("active").collect()
    # Joining each record's list of flags to each of its answers would take quadratic memory.
    offsets = masks.select("position", offset=compute_start_offsets(masks["active"].list.len().to_numpy()))
    kept = verdicts.join(offsets, "position")
    return kept.with_columns(masks["active"].explode().gather(kept["offset"] + kept["token"]))


def count_reasons(run: Run, arm: str) -> dict[str, dict[str, int]]:
    """Return the counts of dropped `records` and masked `sentences`, by reason."""
    selection = scan_selection(run.selection(arm))
    reasons = {"records": pl.col("reason"), "sentences": pl.col("masked_sentences").explode().struct["reason"]}
    return {
        level: dict(selection.select(reason).drop_nulls().group_by("reason").len().sort("reason").collect().iter_rows())
        for level, reason in reasons.items()
    }


def summarize_retention(run: Run, arm: str) -> dict[str, Any]:
    sizes, decisions = read_record_sizes(run), read_decisions(run, arm)
    source = decisions["source"].fill_null(sizes["source"])
    table = sizes.hstack(decisions.drop("source")).with_columns(source).drop_nulls("vig")
    by_source = table.group_by("source").agg(**COUNTS).sort("records_total", "source", descending=[True, False])
    by_length = table.group_by(length=classify_length(pl.col("tokens"))).agg(**COUNTS).sort("length")
    verdicts = read_verdicts(run)
    active = read_verdict_flags(run, arm, verdicts).filter("active")
    return {
        "sources": by_source.rows_by_key("source", named=True, unique=True),
        "lengths": {LENGTH_LABELS[row.pop("length")]: row for row in by_length.iter_rows(named=True)},
        "answers": {
            word: {"total": int((verdicts["yes"] == is_yes).sum()), "active": int((active["yes"] == is_yes).sum())}
            for word, is_yes in (("yes", True), ("no", False))
        },
        "reasons": count_reasons(run, arm),
    }
