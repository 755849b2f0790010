"""Runs with chosen gains and losses, for tests of selection that need no model."""

import json
import re
from dataclasses import dataclass

import numpy as np
import polars as pl

from tests.samples import rows
from visgain.data.ingest import RECORD_SCHEMA
from visgain.run import Run
from visgain.scoring.results import SCORE_SCHEMA
from visgain.tables import write_table

VIG_RULE = {"arms.vig.records": "vig"}  # the top 70% by VIG, with tokens at or above tau and every stop token


@dataclass
class Answer:
    """Each word or mark of `text` is a token, and a stop token follows. `gains` and `losses` repeat as needed."""

    text: str
    gains: object
    losses: object = 2.0
    stop_gain: float = 0.0
    question: str = "?"


def split_tokens(text):
    return [match.span() for match in re.finditer(r"\s*(?:[A-Za-z0-9]+|\S)", text)]


def write_run(directory, records, sources=None, entries=None, has_losses=True):
    """Each record is a list of answers, and an empty one is text-only. Returns the run and the rows of its scores."""
    scores, stored = [], []
    for index, answers in enumerate(records):
        row = {name: [] for name in ("gains", "losses", "token_turns", "starts", "ends", "stops")}
        turns = []
        for answer in answers:
            turns += [{"role": "user", "text": answer.question}, {"role": "assistant", "text": answer.text}]
            spans = split_tokens(answer.text)
            row["gains"] += [*np.resize(answer.gains, len(spans)).astype(float).tolist(), float(answer.stop_gain)]
            row["losses"] += [*np.resize(answer.losses, len(spans)).astype(float).tolist(), 0.0]
            row["token_turns"] += [len(turns) - 1] * (len(spans) + 1)
            row["starts"] += [*(start for start, _ in spans), len(answer.text)]
            row["ends"] += [*(end for _, end in spans), len(answer.text)]
            row["stops"] += [False] * len(spans) + [True]
        vig = float(np.mean(row["gains"])) if answers else None
        scores.append({"position": 2 * index, "id": "", "vig": vig, **row})
        source, entry = sources[index] if sources else "", entries[index] if entries else {}
        turns = turns or [{"role": "user", "text": "?"}, {"role": "assistant", "text": "Yes"}]
        stored.append({"position": 2 * index, "source": source, "turns": turns, "entry": json.dumps(entry)})
    run = Run(directory)
    table = pl.DataFrame(scores, {"position": pl.Int64, "id": pl.String, **SCORE_SCHEMA})
    write_table(table if has_losses else table.drop("losses"), run.scores, records="r", scores="s")
    write_table(pl.DataFrame(stored, RECORD_SCHEMA), run.records, records="r")
    return run, scores


def read_masks(run, arm="vig"):
    return {row["position"]: row["active"] for row in rows(run.mask(arm))}
