"""Which tokens of the kept records carry loss."""

from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import pyarrow

from visgain.errors import VisgainError
from visgain.ownership import check_run_outputs
from visgain.run import Run
from visgain.selection.records import read_scores_facts, scan_selection, select_records
from visgain.selection.sentence_masks import flag_masked_tokens
from visgain.selection.sources import source_names
from visgain.selection.tokens import Levels, active_flags, token_levels
from visgain.settings import Arm
from visgain.storage import replacing
from visgain.tables import read_facts, scan_table, write_table


def select_arm(run: Run, name: str, arm: Arm) -> dict[str, Any]:
    """The arm's selection and mask are replaced only once both are complete."""
    check_run_outputs(run, run.selection(name), run.mask(name))
    with replacing(run.mask(name)) as mask_draft, replacing(run.selection(name)) as selection_draft:
        select_records(run, name, arm, selection_draft)
        return write_mask(run, name, selection_draft, mask_draft)


def mask_tokens(run: Run, name: str) -> dict[str, Any]:
    return write_mask(run, name, run.selection(name), run.mask(name))


def write_mask(run: Run, name: str, selection_path: Path, out: Path) -> dict[str, Any]:
    """The metrics have `sources` if the arm uses them."""
    facts = read_current_facts(run, name, selection_path)
    selection = scan_selection(selection_path).drop("id").collect()
    thresholds = selection["tau"].fill_null(-np.inf).to_numpy()

    def build_flags(batch: Levels) -> pyarrow.ListArray:
        is_masked = flag_masked_tokens(selection["masked_sentences"][batch.rows], batch.lengths)
        offsets = np.append(0, batch.lengths.cumsum())
        return pyarrow.ListArray.from_arrays(offsets, active_flags(batch, thresholds) & ~is_masked)

    flags = list(map(build_flags, token_levels(run.scores, Arm(**facts["arm"]))))
    table = selection.with_columns(active=pl.Series(pyarrow.chunked_array(flags)))
    tokens = pl.col("active").list.len().cast(pl.Int64)
    counts = {
        "tokens_total": tokens.sum(),
        "tokens_kept": tokens.filter("kept").sum(),
        "tokens_active": pl.col("active").list.sum().cast(pl.Int64).filter("kept").sum(),
    }
    metrics = facts["metrics"] | table.select(**counts).row(0, named=True)
    # Null for a text-only record, which is trained on whole.
    masks = table.filter("kept").select("position", pl.when(pl.col("vig").is_not_null()).then("active"))
    write_table(masks, out, scores=facts["scores"], arm=facts["arm"], metrics=metrics)
    by_source = table.drop_nulls(["vig", "source"]).group_by("source", maintain_order=True)
    sources = by_source.agg(pl.first("tau"), records_total=pl.len(), records_kept=pl.sum("kept"), **counts)
    return metrics | ({"sources": sources.rows_by_key("source", named=True, unique=True)} if len(sources) else {})


def current_facts(run: Run, name: str) -> dict[str, Any]:
    """Return the facts of an arm's mask. Raise VisgainError if the arm is stale."""
    facts = read_current_facts(run, name, run.mask(name))
    if not (path := run.selection(name)).exists():  # `dvc pull` may have fetched the mask alone
        return facts
    selection_facts = read_facts(path)
    if any(selection_facts[key] != facts[key] for key in ("scores", "arm")):
        raise VisgainError(f"{run.mask(name)} was not made from {path}: select again for the arm '{name}'")
    if (arm := Arm(**facts["arm"])).uses_sources:
        selection = scan_table(path).select("position", "source").collect()
        if not source_names(run, selection.select("position"), arm).equals(selection["source"]):
            raise VisgainError(f"{path} was made from other source labels: select again for the arm '{name}'")
    return facts


def read_current_facts(run: Run, name: str, path: Path) -> dict[str, Any]:
    scores = read_scores_facts(run)
    facts = read_facts(path)
    if facts["scores"] != scores["scores"]:
        raise VisgainError(f"{path} was made from earlier scores: select again for the arm '{name}'")
    return facts
