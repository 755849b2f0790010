"""The source of each record: a field's value, its data file, or its image's top directory."""

import json
from functools import partial

import polars as pl

from visgain.errors import VisgainError
from visgain.run import Run
from visgain.settings import Arm
from visgain.tables import scan_table


def source_names(run: Run, scores: pl.DataFrame, arm: Arm) -> pl.Series:
    """Return the source of each `position` in `scores`, or nulls if the arm does not use sources."""
    if not arm.uses_sources:
        return pl.repeat(None, len(scores), dtype=pl.String, eager=True)
    records = scan_table(run.records)
    if not arm.source_field:
        records = records.select("position", "source", named=pl.lit(None, pl.String))
    else:
        path = "$" + "".join(f"[{json.dumps(part, ensure_ascii=False)}]" for part in arm.source_field.split("."))
        named = pl.col("entry").map_batches(partial(read_field, path), pl.String, is_elementwise=True)
        records = records.select("position", "source", named=named.str.strip_chars().replace("", None))
    labels = records.collect(engine="streaming")
    if arm.source_field and labels["named"].is_null().all():
        raise VisgainError(f"no record has a field {arm.source_field!r} to name its source")
    joined = scores.join(labels, on="position", how="left", maintain_order="left")
    return joined.select(pl.coalesce("named", "source")).to_series()


def read_field(json_path: str, entries: pl.Series) -> pl.Series:
    """Polars gives null for any entry that holds NaN, infinity or a huge number, so those are rewritten first."""
    values = entries.str.json_path_match(json_path)
    indices = (values.is_null() & entries.str.contains(r"NaN|Infinity|\d{19}")).arg_true()
    decoder = json.JSONDecoder(parse_constant=lambda _: None, parse_int=str)
    rewritten = pl.Series([json.dumps(decoder.decode(entry)) for entry in entries.gather(indices)], dtype=pl.String)
    return values.scatter(indices, rewritten.str.json_path_match(json_path))
