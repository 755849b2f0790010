"""Every record of a run with loss on all its answer tokens, which needs no scores."""

from collections.abc import Callable
from typing import Any

from visgain.models.forward import Row
from visgain.models.preprocessor import Preprocessor
from visgain.models.views import View, tokenize
from visgain.run import Run
from visgain.selection.lessons import Lessons
from visgain.tables import read_facts, scan_table


class AllRecords(Lessons):
    def __init__(self, run: Run, model: Preprocessor, max_rejected: float) -> None:
        self.run = run
        self.table = scan_table(run.records).select("position", "turns", "images")
        super().__init__(model, self.table, max_rejected)

    def tokenized(self, record: dict[str, Any], view_of: Callable[[str], View]) -> Row:
        views = list(map(view_of, record["images"]))
        tokens = tokenize(self.model, record["turns"], views)
        if tokens.is_cut_from(record["turns"]):
            self.cut.add(record["position"])
        return Row(tokens, views, tokens.places)

    def made_from(self) -> dict[str, Any]:
        return {"records": read_facts(self.run.records)["records"]}
