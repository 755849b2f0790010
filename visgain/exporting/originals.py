"""The kept records as they came. They carry no token masks, and need no model."""

from pathlib import Path
from typing import Any

import polars as pl

from visgain.data.originals import with_images
from visgain.data.shards import Shards
from visgain.exporting.files import ImageFolder
from visgain.outputs import write_output
from visgain.run import Run
from visgain.selection.masks import current_facts
from visgain.tables import scan_table, stream_rows


def export_originals(run: Run, arm: str, out: Path) -> dict[str, Any]:
    current_facts(run, arm)
    folder = out.with_name(f"{out.stem}_images")
    kept = scan_table(run.mask(arm)).select("position").collect()["position"]
    entries = scan_table(run.records).filter(pl.col("position").is_in(kept.implode())).select("entry")
    start, between, end = ("", "\n", "\n") if out.suffix.lower() == ".jsonl" else ("[\n", ",\n", "\n]\n")
    shards = Shards(run.images)
    with (
        write_output(out, is_directory=False) as draft,
        write_output(folder) as images_draft,
        draft.open("w", encoding="utf-8") as file,
    ):
        images = ImageFolder(shards, images_draft, Path(folder.name))
        for number, row in enumerate(stream_rows(entries)):
            file.write((between if number else start) + with_images(row["entry"], shards.read, images.path))
        file.write(end)
    return {"records": len(kept), "cut": 0, "skipped": 0, "path": out}
