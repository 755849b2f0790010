"""An arm's records in the tokens of the model that is to learn from them. Training and export both read these."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import polars as pl

from visgain.data.records import count_images
from visgain.errors import BadRecord, VisgainError
from visgain.models.forward import Row
from visgain.models.preprocessor import Preprocessor
from visgain.models.views import View, tokenize
from visgain.run import Run
from visgain.selection.lessons import Lessons
from visgain.selection.masks import current_facts, select_arm
from visgain.selection.transfer import transfer_entry, transferred_run
from visgain.settings import Arm
from visgain.storage import fingerprint
from visgain.tables import read_facts, scan_table


class Kept(Lessons):
    def __init__(self, run: Run, name: str, model: Preprocessor, max_rejected: float) -> None:
        self.model, self.facts = model, current_facts(run, name)
        lost: dict[int, str] = {}
        if read_facts(run.scores)["tokenizer"] != model.chat.fingerprint:
            run, name, lost = self.selected_again(run)
        scores = scan_table(run.scores).select("position", "token_ids", last_turn=pl.col("token_turns").list.last())
        self.table = (
            scan_table(run.mask(name))
            .join(
                scan_table(run.records).select("position", "id", "turns", "images"), "position", maintain_order="left"
            )
            .join(scores, "position", maintain_order="left")
        )
        super().__init__(model, scan_table(run.mask(name)), max_rejected)
        if not self.count:
            raise VisgainError("the arm keeps no record, since all fail their tests: select again with --keep")
        self.skipped = lost
        self.check_skipped()

    def selected_again(self, run: Run) -> tuple[Run, str, dict[int, str]]:
        """A run and an arm in this model's tokens, and the records that the scorer took and it does not."""
        print(f"note: {self.model.name} has other tokens than the scorer, so they take its gains over", file=sys.stderr)
        self.entry = transfer_entry(run, self.model.chat)
        other, name = transferred_run(run, self.model.chat, self.entry), fingerprint(self.facts["arm"])
        lost = scan_table(run.scores).select("position").join(scan_table(other.scores), "position", how="anti")
        select_arm(other, name, Arm(**self.facts["arm"]))
        self.facts["metrics"] = read_facts(other.mask(name))["metrics"]
        return (
            other,
            name,
            dict.fromkeys(lost.collect()["position"], "its text holds a control token, or fails the template"),
        )

    def tokenized(self, record: dict[str, Any], view_of: Callable[[str], View]) -> Row:
        scored = record["active"] is not None
        turns = record["turns"][: record["last_turn"] + 1] if scored else record["turns"]  # later ones have no gains
        views = [view_of(key) for key in record["images"][: count_images(turns)]]
        tokens = tokenize(self.model, turns, views)
        targets = tokens.places[np.array(record["active"][: len(tokens.places)])] if scored else tokens.places
        if not len(targets):
            raise BadRecord("too long: no token that carries loss is within the limit")
        if scored and tokens.answer_ids.tolist() != record["token_ids"][: len(tokens.places)]:
            raise VisgainError(f"the template splits the answers at position {record['position']} unlike the scorer's")
        if tokens.is_cut_from(record["turns"]):
            self.cut.add(record["position"])
        return Row(tokens, views, targets)

    def made_from(self) -> dict[str, Any]:
        return {"scores": self.facts["scores"], "arm": self.facts["arm"], "selection": self.facts["metrics"]}
