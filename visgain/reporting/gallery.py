"""Which records the report shows, and what goes on the card of each."""

import base64
import io
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
from PIL import Image

from visgain.data.blur import make_reference
from visgain.data.records import MARKER
from visgain.data.shards import Shards
from visgain.loops import map_ahead
from visgain.reporting.pieces import Piece, answer_pieces
from visgain.run import Run
from visgain.selection.evidence import assess_run
from visgain.selection.reasons import REASONS
from visgain.selection.records import scan_selection
from visgain.settings import Reference, ReportSettings
from visgain.tables import scan_table

IMAGE_SIDE, REFERENCE_SIDE = 256, 64
MOST_IMAGES, MOST_PIECES, MOST_CARDS = 3, 400, 5000
MAX_REASONS = 10  # for each arm on a card
MAX_QUOTED_CHARACTERS = 40


@dataclass
class Turn:
    text: str
    pieces: list[tuple[Piece, list[int]]]  # of an answer: each with the numbers of the arms that mask it


@dataclass
class Card:
    position: int
    id: str
    source: str
    vig: float
    suspect: bool
    kept_by: list[int]
    reasons: list[tuple[int, str]]  # each with the number of its arm
    images: list[tuple[str, str]]  # each with its reference
    turns: list[Turn]
    shortened: bool


def find_mismatches(run: Run, sources: pl.Series) -> pl.Series:
    """Return the positions of the records that fail the default rule's test for a wrong image, worst first."""
    if sources.is_empty():
        return pl.Series(dtype=pl.Int64)
    return assess_run(run, sources).records.drop_nulls("reason").sort("support", "position")["position"]


def choose_records(scored: pl.DataFrame, mismatches: pl.Series, settings: ReportSettings) -> pl.DataFrame:
    """In the order in which they get room on the page: `mismatches`, both ends of the ranking, then all over it."""
    ranked = scored.sort("vig", descending=True, maintain_order=True)
    examples = min(settings.examples, len(ranked), MOST_CARDS)
    worst = range(len(ranked) - 1, len(ranked) - 1 - examples, -1)
    ends = [rank for pair in zip(worst, range(examples), strict=True) for rank in pair]
    spread = np.linspace(0, len(ranked) - 1, min(settings.gallery, len(ranked))).round().astype(int)
    suspects = mismatches.head(examples)
    positions = (
        suspects.to_list() + ranked["position"][[*ends, *np.random.default_rng(0).permutation(spread)]].to_list()
    )
    chosen = pl.DataFrame({"position": list(dict.fromkeys(positions))[:MOST_CARDS]}, {"position": pl.Int64})
    chosen = chosen.join(ranked.select("position", "source"), "position", maintain_order="left")
    return chosen.with_columns(suspect=pl.col("position").is_in(suspects.implode()))


def make_cards(run: Run, arms: list[str], chosen: pl.DataFrame, reference: Reference) -> Iterator[Card]:
    def rows(table: pl.LazyFrame, *columns: str) -> pl.DataFrame:
        wanted = table.filter(pl.col("position").is_in(chosen["position"].implode()))
        return wanted.select(columns or pl.all()).collect(engine="streaming")

    table = chosen.join(rows(scan_table(run.scores)), "position", maintain_order="left").join(
        rows(scan_table(run.records), "position", "turns", "images"), "position", maintain_order="left"
    )
    masks = [dict(rows(scan_table(run.mask(arm))).iter_rows()) for arm in arms]
    selections = [
        rows(scan_selection(run.selection(arm))).rows_by_key("position", named=True, unique=True) for arm in arms
    ]
    images = Shards(run.images)

    def card(row: dict[str, Any]) -> Card:
        active = {number: own[row["position"]] for number, own in enumerate(masks) if row["position"] in own}
        turns, room = [], MOST_PIECES
        for index, turn in enumerate(row["turns"][: row["token_turns"][-1] + 1]):
            if room <= 0:
                room -= 1
                break
            pieces = answer_pieces(turn["text"], index, row)
            marked = [(piece, masking(piece, active)) for piece in pieces[:room]]
            turns.append(Turn(turn["text"].replace(MARKER, " ").strip(), marked))
            room -= len(pieces)
        pictures = [
            (data_url(image.copy(), IMAGE_SIDE), data_url(make_reference(image, reference), REFERENCE_SIDE))
            for image in map(images.image, row["images"][:MOST_IMAGES])
        ]
        about = {name: row[name] for name in ("position", "id", "source", "vig", "suspect")}
        shortened = room < 0 or len(row["images"]) > MOST_IMAGES
        reasons = [
            (number, text)
            for number, selection in enumerate(selections)
            for text in describe_reasons(selection[row["position"]], row["turns"])
        ]
        return Card(**about, kept_by=list(active), reasons=reasons, images=pictures, turns=turns, shortened=shortened)

    return map_ahead(card, table.iter_rows(named=True))


def describe_reasons(decision: dict[str, Any], turns: list[dict[str, str]]) -> Iterator[str]:
    if decision["reason"]:
        yield f"Dropped: {REASONS[decision['reason']]}."
    for sentence in (decision["masked_sentences"] or [])[:MAX_REASONS]:
        text = turns[sentence["turn"]]["text"][sentence["start"] : sentence["end"]].strip()
        quoted = text if len(text) <= MAX_QUOTED_CHARACTERS else text[:MAX_QUOTED_CHARACTERS] + "…"
        yield f"Masked “{quoted}”: {REASONS[sentence['reason']]}."


def masking(piece: Piece, active: dict[int, list[bool]]) -> list[int]:
    return [arm for arm, flags in active.items() if not any(flags[token] for token in piece.tokens)]


def data_url(image: Image.Image, side: int) -> str:
    image.thumbnail((side, side))
    image.save(jpeg := io.BytesIO(), "JPEG", quality=75)
    return "data:image/jpeg;base64," + base64.b64encode(jpeg.getvalue()).decode()
