"""Metrics as functions of summed counts, which lets one bootstrap serve every benchmark."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from visgain.settings import GradeSettings

Counts = Mapping[str, float | None]  # of one answer. A name that it lacks, or has as None, does not apply to it
Metrics = dict[str, np.ndarray]  # each one's value on the data itself, and then on each draw
DRAW_CELLS = 1 << 22  # bounds the memory of the draws


@dataclass
class Totals:
    sums: Metrics
    means: Metrics  # over the answers that the count applies to; NaN where there is none


def ratio(part: np.ndarray, whole: np.ndarray, empty: float = 0) -> np.ndarray:
    """By default zero where there is nothing to divide by, as when a model never says yes."""
    return np.divide(part, whole, out=np.full(part.shape, float(empty)), where=whole != 0)


def resample(
    groups: list[str], counts: list[Counts], metrics: Callable[[Totals], Metrics], settings: GradeSettings
) -> Metrics:
    """Answers about one image are not independent, so images are drawn. Equal groups get equal draws, which pairs
    the answers of two models."""
    rows = {group: row for row, group in enumerate(sorted(set(groups)))}
    names = dict.fromkeys(name for counted in counts for name in counted)
    columns = {name: column for column, name in enumerate(names)}
    table = np.zeros((2, len(rows), len(columns)))
    for group, counted in zip(groups, counts, strict=True):
        for name, value in counted.items():
            if value is not None:
                table[:, rows[group], columns[name]] += value, 1

    rng, chances = np.random.default_rng(settings.seed), np.full(len(rows), 1 / len(rows))
    drawn, step = [table.sum(1, keepdims=True)], max(1, DRAW_CELLS // len(rows))
    for start in range(0, settings.resamples, step):
        drawn.append(rng.multinomial(len(rows), chances, min(step, settings.resamples - start)).astype(float) @ table)
    sums, sizes = np.concatenate(drawn, 1).transpose(0, 2, 1)
    return metrics(
        Totals(dict(zip(names, sums, strict=True)), dict(zip(names, ratio(sums, sizes, np.nan), strict=True)))
    )


def with_interval(values: np.ndarray) -> dict[str, Any]:
    """A metric's value and its 95% interval. All are None where the value can't be known."""
    draws = values[1:][np.isfinite(values[1:])]
    if not np.isfinite(values[0]) or not len(draws):
        return {"value": None, "low": None, "high": None}
    low, high = np.percentile(draws, [2.5, 97.5])
    return {"value": float(values[0]), "low": float(low), "high": float(high)}
