"""One tokenizer's gains taken over by another's tokens, through the characters that they cover."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from visgain.cache import Entry
from visgain.errors import BadRecord
from visgain.loops import map_ahead, progress
from visgain.models.chat import Chat, Tokens
from visgain.run import Run
from visgain.scoring.results import gain_columns
from visgain.storage import code_fingerprint, fingerprint
from visgain.tables import read_facts, scan_table, stream_rows, write_rows

Spans = tuple[np.ndarray, np.ndarray]


def cells(lengths: np.ndarray, turns: np.ndarray, starts: np.ndarray, ends: np.ndarray, stops: np.ndarray) -> Spans:
    """Each token's span in the turns laid end to end, each with one more cell for its end.

    No character is left out, as a tokenizer that trims its offsets would leave the spaces, and no span is empty.
    """
    first, last = (np.cumsum(lengths + 1) - lengths - 1)[turns], np.cumsum(lengths + 1)[turns] - 1
    before_stop = np.append(stops[1:], True)
    ends = np.where(before_stop, last, np.maximum(first + ends, first + 1))
    previous = np.maximum(first, np.append(0, ends[:-1]))
    starts = np.minimum(np.minimum(first + starts, previous), ends - 1)
    return np.where(stops, last, starts), np.where(stops, last + 1, ends)


def share_gains(gains: np.ndarray, given: Spans, wanted: Spans) -> np.ndarray:
    """A token's gain is spread evenly over its cells, and a cell's goes in equal parts to the tokens that cover it."""
    if np.array_equal(given, wanted):  # exactly, also for tokens that share a character
        return gains

    def by_cell(spans: Spans, values: np.ndarray) -> np.ndarray:
        size = given[1][-1] + 1
        return np.cumsum(np.bincount(spans[0], values, size) - np.bincount(spans[1], values, size))

    covering = np.maximum(by_cell(wanted, np.ones(len(wanted[0]))), 1)
    totals = np.append(0, np.cumsum(by_cell(given, gains / (given[1] - given[0])) / covering))
    return (totals[wanted[1]] - totals[wanted[0]]).astype(np.float32)


def transferred_gains(scored: dict[str, Any], tokens: Tokens, column: str = "gains") -> np.ndarray:
    lengths = np.array([len(turn["text"]) for turn in scored["turns"]])
    given = cells(lengths, *(np.array(scored[name]) for name in ("token_turns", "starts", "ends", "stops")))
    wanted = cells(lengths, tokens.turns, tokens.starts, tokens.ends, tokens.stops)
    return share_gains(np.array(scored[column], np.float32), given, wanted)


def transfer_entry(run: Run, chat: Chat) -> Entry:
    code = code_fingerprint("selection/*.py", "models/chat.py")
    key = fingerprint(read_facts(run.scores)["scores"], chat.fingerprint, code)
    return Entry("transfers", key, str(run.root.absolute()))


def transferred_run(run: Run, chat: Chat, entry: Entry) -> Run:
    """A run in the cache with the same records, and with scores for this chat's tokens."""
    facts, key, other = read_facts(run.scores), entry.folder.name, Run(entry.folder)
    other.records = run.records
    if other.scores.exists():
        return other

    def transferred(row: dict[str, Any]) -> dict[str, Any] | None:
        if row["vig"] is None:
            return row
        try:
            tokens = chat.tokenize(row["turns"][: row["token_turns"][-1] + 1])
        except BadRecord:  # such as text that is a control token of this model; counted by its absence
            return None
        losses = {"losses": transferred_gains(row, tokens, "losses").tolist()} if "losses" in row else {}
        return row | gain_columns(tokens, transferred_gains(row, tokens)) | losses

    turns = scan_table(run.records).select("position", "turns")
    scored = stream_rows(scan_table(run.scores).join(turns, on="position", maintain_order="left"))
    rows: Iterator[dict[str, Any]] = filter(None, progress(map_ahead(transferred, scored), "transfer", "records"))
    schema = scan_table(run.scores).collect_schema()
    write_rows(rows, schema, other.scores, lambda: {"records": facts["records"], "scores": key})
    return other
