"""Parquet tables that say in their metadata which format they have and what they were made from."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import batched
from pathlib import Path
from typing import Any

import polars as pl
import pyarrow
import pyarrow.parquet

from visgain.errors import VisgainError, reachable
from visgain.storage import FORMAT, replacing

ROW_GROUP = 4096


def table_metadata(**facts: Any) -> dict[str, str]:
    return {"visgain": json.dumps({"format": FORMAT, **facts})}


def write_table(table: pl.DataFrame | pl.LazyFrame, path: Path, **facts: Any) -> None:
    with replacing(path) as draft:
        table.lazy().sink_parquet(draft, metadata=table_metadata(**facts), row_group_size=16384)


@contextmanager
def table_writer(columns: Mapping[str, Any], path: Path) -> Iterator[Any]:
    schema = pl.DataFrame(schema=columns).to_arrow().schema
    with replacing(path) as draft, pyarrow.parquet.ParquetWriter(draft, schema, compression="zstd") as writer:
        yield writer


def write_rows(
    rows: Iterable[dict[str, Any]], columns: Mapping[str, Any], path: Path, facts: Callable[[], dict[str, Any]]
) -> None:
    """Without holding them all. `facts` is called after the last."""
    with table_writer(columns, path) as writer:
        for group in batched(rows, ROW_GROUP):
            writer.write_table(pyarrow.Table.from_pylist(group, writer.schema))
        writer.add_key_value_metadata(table_metadata(**facts()))


def join_tables(parts: Iterable[Path], columns: Mapping[str, Any], path: Path, **facts: Any) -> None:
    with table_writer(columns, path) as writer:
        for part in parts:
            writer.write_table(pyarrow.parquet.ParquetFile(part).read().cast(writer.schema))
        writer.add_key_value_metadata(table_metadata(**facts))


def read_facts(path: Path) -> dict[str, Any]:
    if not reachable(path).is_file():
        raise VisgainError(f"{path} does not exist: check the run's folder, or run the step that makes it")
    try:
        with path.open("rb") as file:
            facts = json.loads(pl.read_parquet_metadata(file)["visgain"])
    except pl.exceptions.PolarsError, KeyError:
        raise VisgainError(f"{path} is damaged, or visgain did not write it: move it, and run its step again") from None
    if facts["format"] > FORMAT:
        raise VisgainError(f"{path} has format {facts['format']}, and this visgain reads up to {FORMAT}: upgrade it")
    return facts


def scan_table(path: Path) -> pl.LazyFrame:
    read_facts(path)
    return pl.scan_parquet(path, glob=False)  # brackets and stars in a user's folder name are not patterns


def stream_rows(table: pl.LazyFrame) -> Iterator[dict[str, Any]]:
    return (row for batch in table.collect_batches(chunk_size=ROW_GROUP) for row in batch.iter_rows(named=True))
