"""An arm's selection: the records that it keeps, and the tau or the masked sentences of each."""

import math
import sys
from bisect import bisect_right
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from visgain.errors import VisgainError
from visgain.run import Run
from visgain.selection.evidence import REASON_TYPE, assess_run, build_reason
from visgain.selection.ranking import order_records
from visgain.selection.sentence_masks import (
    MASKED_SENTENCES_TYPE,
    attach_masked_sentences,
    count_masked_tokens,
    fail_empty_records,
    shuffle_masks,
)
from visgain.selection.sources import source_names
from visgain.selection.tokens import active_flags, token_levels
from visgain.settings import Arm
from visgain.tables import read_facts, scan_table, write_table

MAX_SOURCES = 10_000
Chooser = Callable[[Fraction], tuple[np.ndarray, np.ndarray]]
REASON_COLUMNS = {"reason": pl.String(), "masked_sentences": MASKED_SENTENCES_TYPE}


def chooser(vig: np.ndarray, sources: np.ndarray, order: np.ndarray) -> Chooser:
    """From a share to whether each record is kept, and its tau. `sources` numbers them from 0, with no gaps.

    Whatever the `order` of the records, tau is the lowest VIG among the top share of the record's source.
    """
    sizes = np.bincount(sources)
    firsts = sizes.cumsum() - sizes
    ranked = np.lexsort((-vig, sources))
    rank = np.empty(len(vig), np.int64)
    rank[order[np.argsort(sources[order], kind="stable")]] = np.arange(len(vig)) - np.repeat(firsts, sizes)

    def choose(share: Fraction) -> tuple[np.ndarray, np.ndarray]:
        counts = np.array([math.ceil(share * size) for size in sizes.tolist()])
        return rank < counts[sources], vig[ranked[firsts + counts - 1]][sources]

    return choose


def select_records(run: Run, name: str, arm: Arm, out: Path | None = None) -> dict[str, Any]:
    scores_facts = read_scores_facts(run)
    table = scan_table(run.scores).select("position", "id", "vig").collect()
    is_scored = table["vig"].is_not_null().to_numpy()
    if not is_scored.any():
        raise VisgainError(f"{run.scores} holds no record with an image, so there is nothing to rank")
    table = table.with_columns(source=source_names(run, table, arm), reason=pl.lit(None, REASON_TYPE))
    evidence = assess_run(run, table["source"]) if arm.uses_evidence else None
    active_counts = None
    if evidence and arm.masks_sentences:
        evidence = fail_empty_records(evidence)
        active_counts = evidence.records["token_count"].to_numpy() - count_masked_tokens(evidence)
    if evidence and evidence.unassessed_count and arm.records != "loss":
        print(
            f"note: {evidence.unassessed_count:,} records or answers fail their test and stay, since most of their "
            "source fails too. Check that the source has the right images, or score with a stronger model",
            file=sys.stderr,
        )

    tau = np.full(len(table), np.nan)
    if evidence and arm.keep is None and arm.budget is None:
        table = table.with_columns(evidence.records["reason"])
    else:
        order = order_records(run, arm, table, evidence)
        choose = chooser(table["vig"].drop_nulls().to_numpy(), number_sources(table, arm), order)
        # As text, since in floats 0.07 * 100 is above 7.
        share = find_share(run, arm, choose, is_scored, active_counts) if arm.budget else Fraction(str(arm.keep))
        kept = ~is_scored  # text-only records are not ranked, and all stay
        kept[is_scored], taus = choose(share)
        if arm.uses_tau:
            tau[is_scored] = taus
        reason = build_reason("random" if arm.records == "random" else "rank")
        if evidence and arm.records == "support":
            reason = pl.coalesce(evidence.records["reason"], reason)
        table = table.with_columns(reason=pl.when(pl.Series(~kept)).then(reason))
    if evidence and arm.tokens == "shuffled":
        evidence = shuffle_masks(evidence, table["reason"], arm.seed)
        table = table.with_columns(evidence.records["reason"])
    table = table.with_columns(
        pl.col("reason").cast(pl.String),
        kept=pl.col("reason").is_null(),
        tau=pl.Series(tau, nan_to_null=True),
        support=evidence.records["support"] if evidence else pl.lit(None, pl.Float32),
    )
    table = attach_masked_sentences(table, evidence if arm.masks_sentences else None)
    metrics = {
        "tau": table["tau"].min(),
        "records_total": int(is_scored.sum()),
        "records_kept": int(table["kept"].filter(is_scored).sum()),
        "text_only": int((~is_scored).sum()),
    }
    columns = "position", "id", "vig", "kept", "source", "tau", "support", *REASON_COLUMNS
    path = out or run.selection(name)
    write_table(table.select(columns), path, scores=scores_facts["scores"], arm=arm.model_dump(), metrics=metrics)
    return metrics


def read_scores_facts(run: Run) -> dict[str, Any]:
    """Positions from another data file would pick the wrong records."""
    facts = read_facts(run.scores)
    if facts["records"] != read_facts(run.records)["records"]:
        raise VisgainError(f"{run.scores} belongs to other records than {run.records}: score again")
    return facts


def scan_selection(path: Path) -> pl.LazyFrame:
    """Selections of releases before 0.7 have no reasons, which are then null."""
    table = scan_table(path)
    stored = table.collect_schema()
    return table.with_columns(
        pl.lit(None, dtype).alias(name) for name, dtype in REASON_COLUMNS.items() if name not in stored
    )


def number_sources(table: pl.DataFrame, arm: Arm) -> np.ndarray:
    """Return a number for each scored record. Each number keeps the arm's share of its records, rounded up."""
    sources = table.drop_nulls("vig")["source"].fill_null("")
    if not arm.per_source:
        return np.zeros(len(sources), np.int64)
    numbers = sources.rank("dense").cast(pl.Int64).to_numpy() - 1
    if numbers.max() >= MAX_SOURCES:
        raise VisgainError(
            f"the records have {numbers.max() + 1:,} sources, and the limit is {MAX_SOURCES:,}: "
            "name a field with fewer values in source_field"
        )
    return numbers


def find_share(
    run: Run, arm: Arm, choose: Chooser, is_scored: np.ndarray, active_counts: np.ndarray | None
) -> Fraction:
    """Return the largest share within the budget. A larger one keeps more records and lowers tau."""
    assert arm.budget
    batches = list(token_levels(run.scores, arm)) if active_counts is None else []
    total = int(is_scored.sum())
    thresholds = np.full(len(is_scored), np.nan)

    def count_active_tokens(count: int) -> int:
        kept, taus = choose(Fraction(count, total))
        if active_counts is not None:
            return int(active_counts[is_scored][kept].sum())
        thresholds[is_scored] = np.where(kept, taus, np.nan)
        return sum(int(np.count_nonzero(active_flags(batch, thresholds))) for batch in batches)

    if not (count := bisect_right(range(1, total + 1), arm.budget, key=count_active_tokens)):
        least = count_active_tokens(1)
        raise VisgainError(f"the budget of {arm.budget:,} tokens is too small: the least is {least:,}")
    return Fraction(count, total)
