"""Records for a model to learn from, and the count of those that it can't take."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import polars as pl

from visgain.data.rejections import allowance
from visgain.errors import BadRecord, VisgainError
from visgain.models.forward import Row
from visgain.models.preprocessor import Preprocessor
from visgain.models.views import View
from visgain.parts import height


class Lessons(ABC):
    table: pl.LazyFrame  # with at least `position`, `turns` and `images`

    def __init__(self, model: Preprocessor, records: pl.LazyFrame, max_rejected: float) -> None:
        self.model, self.count = model, height(records)
        self.allowed = allowance(self.count, max_rejected)
        self.skipped: dict[int, str] = {}  # by position, with the reason
        self.cut: set[int] = set()

    @abstractmethod
    def tokenized(self, record: dict[str, Any], view_of: Callable[[str], View]) -> Row: ...

    @abstractmethod
    def made_from(self) -> dict[str, Any]:
        """What stands for all the rows."""

    def row(self, record: dict[str, Any], view_of: Callable[[str], View]) -> Row | None:
        """From a row of `table`. None if the record is skipped."""
        try:
            return self.tokenized(record, view_of)
        except BadRecord as error:
            self.skipped[record["position"]] = str(error)
            self.check_skipped()
            return None

    def check_skipped(self) -> None:
        if len(self.skipped) > self.allowed:
            position = min(self.skipped.copy())
            raise VisgainError(
                f"{self.model.name} can't take {len(self.skipped)} of the {self.count} records, which is more "
                f"than ingest.max_rejected allows. At position {position}: {self.skipped[position]}"
            )

    def seen(self) -> list[list[Any]]:
        """What `row` has skipped and cut, for another rank or a later attempt to add to its own."""
        return [list(self.skipped.copy().items()), sorted(self.cut.copy())]

    def add_seen(self, others: list[Any]) -> None:
        for skipped, cut in others:
            self.skipped.update(skipped)
            self.cut.update(cut)
        self.check_skipped()

    def counts(self) -> dict[str, int]:
        return {"cut": len(self.cut), "skipped": len(self.skipped)}

    def lineage(self) -> dict[str, Any]:
        """What to store beside a model or an export."""
        return {**self.made_from(), "skipped": dict(sorted(self.skipped.items()))}
