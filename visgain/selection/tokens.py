"""The token rules, over the stored gains, a batch of records at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow.parquet

from visgain.settings import Arm

BATCH_RECORDS = 16384
ALWAYS = np.float32("inf")


@dataclass
class Levels:
    rows: slice  # of the scores
    lengths: np.ndarray
    levels: np.ndarray  # for each token, the highest tau at which it carries loss


def token_levels(scores: Path, arm: Arm) -> Iterator[Levels]:
    first, random = 0, np.random.default_rng([arm.seed, 1])  # apart from the draw of records
    with pyarrow.parquet.ParquetFile(scores, pre_buffer=False) as file:
        for batch in file.iter_batches(BATCH_RECORDS, columns=["gains", "stops"]):
            gains, stops = (column.flatten().to_numpy(zero_copy_only=False) for column in batch.columns)
            lengths = batch["gains"].value_lengths().to_numpy()
            if arm.token_tau is not None:
                gains = np.where(gains >= np.float64(arm.token_tau), ALWAYS, -ALWAYS)
            if arm.tokens == "random":
                gains = shuffled_within_records(gains, lengths, ~stops, random)
            is_exempt = stops if arm.tokens in ("vig", "random") else arm.tokens != "paper"
            yield Levels(slice(first, first + len(batch)), lengths, np.where(is_exempt, ALWAYS, gains))
            first += len(batch)


def shuffled_within_records(
    gains: np.ndarray, lengths: np.ndarray, movable: np.ndarray, random: np.random.Generator
) -> np.ndarray:
    """Any tau then passes as many tokens of each record as it did before."""
    records = np.repeat(np.arange(len(lengths)), lengths)[movable]
    shuffled = gains.copy()
    shuffled[movable] = gains[movable][np.argsort(records + random.random(len(records)), kind="stable")]
    return shuffled


def active_flags(batch: Levels, thresholds: np.ndarray) -> np.ndarray:
    """`thresholds` has each record's tau, or NaN if it is not kept.

    They stay in float64: rounded to float32, one could pass a gain that lies just below it.
    """
    return batch.levels >= np.repeat(thresholds[batch.rows], batch.lengths)
