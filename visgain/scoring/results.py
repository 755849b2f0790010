"""A scored record as it is stored."""

from typing import Any

import numpy as np
import polars as pl

from visgain.models.chat import Tokens
from visgain.scoring.engine import Result

SCORE_SCHEMA: dict[str, Any] = {
    "vig": pl.Float64,
    "token_ids": pl.List(pl.Int32),
    "gains": pl.List(pl.Float32),
    "losses": pl.List(pl.Float32),  # with the real image. Scores of releases before 0.7 lack this column
    "token_turns": pl.List(pl.Int32),
    "starts": pl.List(pl.Int32),
    "ends": pl.List(pl.Int32),
    "stops": pl.List(pl.Boolean),
    "cut": pl.Boolean,
}


def result_row(result: Result) -> dict[str, Any]:
    row: dict[str, Any] = {"key": result.job.key, "reason": result.reason}
    if (tokens := result.tokens) is None:
        return row
    row["cut"] = tokens.is_cut_from(result.job.turns)
    if result.gains is None or result.losses is None:
        return row | {name: [] for name, dtype in SCORE_SCHEMA.items() if dtype == pl.List}
    return row | gain_columns(tokens, result.gains) | {"losses": result.losses.tolist()}


def gain_columns(tokens: Tokens, gains: np.ndarray) -> dict[str, Any]:
    return {
        "vig": float(gains.mean(dtype=np.float64)),
        "token_ids": tokens.answer_ids.tolist(),
        "gains": gains.tolist(),
        "token_turns": tokens.turns.tolist(),
        "starts": tokens.starts.tolist(),
        "ends": tokens.ends.tolist(),
        "stops": tokens.stops.tolist(),
    }
