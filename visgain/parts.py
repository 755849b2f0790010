"""Tables cut into parts on disk, so that joining and sorting take the same memory however many rows there are."""

import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path

import polars as pl

from visgain.storage import remove

PART_ROWS = 32_768
PART_BYTES = 64 << 20


def height(table: pl.LazyFrame) -> int:
    return table.select(pl.len()).collect().item()


def part_count(rows: int, size: int = 0) -> int:
    return 1 + max(rows // PART_ROWS, size // PART_BYTES)


def split(table: pl.LazyFrame, number: pl.Expr, count: int, scratch: Path) -> Iterator[pl.DataFrame]:
    """Parts 0 to `count` - 1, empty ones too. Within a part the rows keep their order."""
    if count == 1:
        yield table.collect()
        return
    folder, schema = scratch / uuid.uuid4().hex, table.collect_schema()
    parts = pl.PartitionBy(folder, key={"part": number}, include_key=False)
    table.sink_ipc(parts, mkdir=True, compression="lz4", record_batch_size=256)  # each part buffers one batch
    for part in (folder / f"part={index}" for index in range(count)):
        yield scan(sorted(part.glob("*")), schema).collect()
        remove(part)


def gathered(parts: Iterable[pl.DataFrame], scratch: Path) -> pl.LazyFrame:
    """The parts end to end. There must be one at least."""
    paths = []
    for part in parts:
        paths.append(scratch / f"{uuid.uuid4().hex}.arrow")
        part.write_ipc(paths[-1], compression="lz4", record_batch_size=1024)
    return scan(paths, part.schema)


def scan(paths: list[Path], schema: pl.Schema) -> pl.LazyFrame:
    return pl.scan_ipc(paths, glob=False, hive_partitioning=False) if paths else pl.LazyFrame(schema=schema)
