"""The list of records that can't be used, and the limit on their share."""

from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

import polars as pl

from visgain.errors import VisgainError
from visgain.ownership import check_run_outputs
from visgain.run import Run
from visgain.tables import scan_table, write_table

REJECTED_SCHEMA = {"position": pl.Int64, "id": pl.String, "reason": pl.String}


class TooManyRejected(VisgainError):
    """Carries the list, since the step that raises this leaves no output of its own."""

    def __init__(self, message: str, rejected: pl.DataFrame) -> None:
        super().__init__(message)
        self.rejected = rejected


def is_rejection_list(path: Path) -> bool:
    try:
        return scan_table(path).collect_schema() == REJECTED_SCHEMA
    except VisgainError:
        return False


def allowance(total: int, max_rejected: float) -> int:
    return int(Fraction(str(max_rejected)) * total)


def count_by_kind(rejected: pl.DataFrame) -> list[tuple[str, int, int, str]]:
    """Each kind of fault, commonest first, with its count and its first position and reason."""
    kinds = rejected.group_by(kind=pl.col("reason").str.split(":").list.first(), maintain_order=True)
    return kinds.agg(pl.len(), pl.first("position", "reason")).sort("len", descending=True, maintain_order=True).rows()


def check_rejected(rejected: pl.DataFrame, total: int, max_rejected: float) -> None:
    if len(rejected) <= allowance(total, max_rejected):
        return
    lines = [f"  {count} like position {position}: {reason}" for _, count, position, reason in count_by_kind(rejected)]
    raise TooManyRejected(
        f"{len(rejected)} of {total} records were rejected, and the limit is {max_rejected * 100:g}%. "
        "Mend them, or raise --max-rejected (ingest.max_rejected).\n" + "\n".join(lines[:10]),
        rejected,
    )


@contextmanager
def listing_rejections(run: Run) -> Iterator[None]:
    """Leave the whole list behind when the limit stops a run, but not in place of a finished run's own."""
    try:
        yield
    except TooManyRejected as error:
        path = run.rejected_in_failure if run.scores.exists() else run.rejected
        check_run_outputs(run, path)
        write_table(error.rejected, path)
        raise VisgainError(f"{error}\nAll of them are listed in {path}") from None
