"""The order in which each record rule keeps the scored records."""

import numpy as np
import polars as pl

from visgain.errors import VisgainError
from visgain.run import Run
from visgain.selection.evidence import Evidence
from visgain.selection.sentences import SHORT
from visgain.settings import Arm

LENGTH_LIMITS = 4, 16, 64, 256  # the longest of each length class, in answer tokens


def classify_length(token_count: pl.Expr) -> pl.Expr:
    return pl.sum_horizontal(token_count > limit for limit in LENGTH_LIMITS)


def interleave_groups(table: pl.DataFrame, *keys: str | pl.Expr) -> pl.DataFrame:
    """Reorder `table` so that any prefix holds an equal fraction of each group. The order within a group stays."""
    percentile = ((pl.int_range(pl.len()) + 0.5) / pl.len()).over(*keys)
    return table.sort(percentile, maintain_order=True)


def order_records(run: Run, arm: Arm, scores: pl.DataFrame, evidence: Evidence | None) -> np.ndarray:
    """Return indices into the rows of `scores` that have a VIG, best first. Ties go to the earlier record."""
    table = scores.select("position", "vig")
    if evidence:
        table = table.hstack(evidence.records.drop("position"))
    table = table.drop_nulls("vig").with_row_index()
    if arm.records == "random":
        return np.random.default_rng(arm.seed).permutation(len(table))
    if arm.records == "support":
        table = table.sort("word_gain", descending=True, maintain_order=True)
        yes_or_no = pl.col("first_kind").clip(lower_bound=SHORT)
        table = interleave_groups(table, "source", classify_length(pl.col("token_count")), yes_or_no)
        table = interleave_groups(table.sort(pl.col("reason").is_not_null(), maintain_order=True), "source")
    elif arm.records == "loss":
        if table["word_loss"].has_nulls():
            raise VisgainError(f"{run.scores} is from a release that stored no losses: score again for `records: loss`")
        table = table.sort("word_loss", maintain_order=True)
    else:
        if arm.records == "visnec":
            from visgain.selection.clusters import cluster_questions  # imports torch

            table = table.with_columns(cluster=cluster_questions(run, table["position"], arm))
        table = table.sort("vig", descending=True, maintain_order=True)
        table = interleave_groups(table, "cluster") if arm.records == "visnec" else table
    return table["index"].to_numpy()
