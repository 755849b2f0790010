"""Long work saved in atomic chunks, keyed by content and settings. It gives both resume and incremental runs."""

import io
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import polars as pl

from visgain.cache import Entry, scratch_folder
from visgain.errors import VisgainError
from visgain.loops import map_ahead
from visgain.parts import gathered, height, part_count, split
from visgain.settings import CacheKind
from visgain.storage import digest, replacing
from visgain.tables import table_metadata

CHUNK_SECONDS = 30  # the most work that a kill can cost, beside the batch in progress
CHUNK_ROWS = 4096
CHUNK_BYTES = 16 << 20


class Chunks:
    """Rows with a `key` column, all made under the same settings. The tables that it gives lie in `scratch`."""

    def __init__(self, folder: Path, scratch: Path, schema: Mapping[str, Any]) -> None:
        self.folder, self.scratch = folder, scratch
        self.schema = pl.Schema({"key": pl.String, **schema})
        paths = sorted(folder.glob("*.parquet"))
        self.earlier = [path for path, whole in zip(paths, map_ahead(is_whole, paths, 2), strict=True) if whole]
        self.written: list[Path] = []

    def scan(self) -> pl.LazyFrame:
        """With a column `cached`. A key may come twice, since two runs at once may both have made it."""
        if lost := [path for path in self.earlier + self.written if not path.exists()]:
            raise VisgainError(f"{lost[0]} was removed from the cache during this run: run it again")
        return pl.concat(
            (
                pl.scan_parquet(paths, glob=False, schema=self.schema, missing_columns="insert")
                if paths
                else pl.LazyFrame(schema=self.schema)
            ).with_columns(cached=old)
            for paths, old in ((self.earlier, True), (self.written, False))
        )

    def missing(self, wanted: pl.LazyFrame) -> pl.LazyFrame:
        """The first row of `wanted` for each key that no chunk holds. They come in no order, with their `row`."""
        parts = self.side_by_side(wanted, self.scan().select("key"), self.part_count(wanted))
        absent = (own.join(held, "key", how="anti", maintain_order="left") for own, held in parts)
        return gathered((part.filter(pl.col("key").is_first_distinct()) for part in absent), self.scratch)

    def found(self, wanted: pl.LazyFrame) -> pl.LazyFrame:
        """Each row of `wanted`, in order, with what its chunk holds."""
        count, rows = self.part_count(wanted), height(wanted)
        parts = self.side_by_side(wanted, self.scan(), count)
        joined = gathered((own.join(held.unique("key", keep="first"), "key") for own, held in parts), self.scratch)
        if lacking := rows - height(joined):
            raise VisgainError(f"{lacking:,} results are missing from {self.folder}: run the same command again")
        in_order = split(joined, pl.col("row") // (rows // count + 1), count, self.scratch)
        return gathered((part.sort("row").drop("row") for part in in_order), self.scratch)

    def part_count(self, wanted: pl.LazyFrame) -> int:
        rows = max(height(wanted), height(self.scan()))
        return part_count(rows, sum(path.stat().st_size for path in self.earlier + self.written))

    def side_by_side(self, wanted: pl.LazyFrame, held: pl.LazyFrame, count: int) -> Iterator[tuple[pl.DataFrame, ...]]:
        tables = wanted.with_row_index("row"), held
        return zip(*(split(table, pl.col("key").hash() % count, count, self.scratch) for table in tables), strict=True)

    def save(self, rows: Iterable[dict[str, Any]]) -> None:
        waiting: list[dict[str, Any]] = []
        size, written_at = 0, time.monotonic()
        try:
            for row in rows:
                waiting.append(row)
                size += sum(map(sys.getsizeof, row.values()))
                if len(waiting) >= CHUNK_ROWS or size > CHUNK_BYTES or time.monotonic() - written_at > CHUNK_SECONDS:
                    self.write(waiting)
                    waiting, size, written_at = [], 0, time.monotonic()
        finally:
            if waiting:
                self.write(waiting)

    def write(self, rows: list[dict[str, Any]]) -> None:
        buffer = io.BytesIO()
        pl.DataFrame(rows, schema=self.schema).write_parquet(buffer, metadata=table_metadata())
        with replacing(path := self.folder / f"{digest(buffer.getbuffer())}.parquet") as draft:
            draft.write_bytes(buffer.getbuffer())
        self.written.append(path)


def is_whole(chunk: Path) -> bool:
    """A chunk is named by its digest. One that is damaged is removed."""
    if digest(chunk.read_bytes()) == chunk.stem:
        return True
    print(f"warning: the chunk {chunk} is damaged, so its rows are made again", file=sys.stderr)
    chunk.unlink(missing_ok=True)
    return False


@contextmanager
def open_chunks(kind: CacheKind, key: str, schema: Mapping[str, Any], about: str) -> Iterator[Chunks]:
    """`key` stands for all the settings that decide a row."""
    with Entry(kind, key, about) as entry, scratch_folder() as scratch:
        yield Chunks(entry.folder, scratch, schema)
