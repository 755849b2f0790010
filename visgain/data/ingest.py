"""Records to Parquet, and their images to shards, in one streaming pass."""

import hashlib
import sys
from collections.abc import Iterable
from itertools import islice
from typing import Any

import polars as pl

from visgain.data.examine import Examination, Examined, Sample
from visgain.data.journal import Journal
from visgain.data.rejections import check_rejected
from visgain.data.shards import ShardWriter
from visgain.loops import progress
from visgain.run import Run
from visgain.settings import IngestSettings
from visgain.staging import staging
from visgain.storage import digest, remove_drafts
from visgain.tables import join_tables, scan_table, write_rows, write_table

PART_RECORDS = 4096  # the most that a kill can cost
RECORD_SCHEMA: dict[str, Any] = {
    "position": pl.Int64,
    "id": pl.String,
    "key": pl.String,
    "source": pl.String,
    "turns": pl.List(pl.Struct({"role": pl.String, "text": pl.String})),
    "images": pl.List(pl.String),
    "entry": pl.String,
}


def ingest(run: Run, settings: IngestSettings) -> dict[str, int]:
    with staging(run) as staged:
        return ingest_in_place(staged, settings)


def ingest_in_place(run: Run, settings: IngestSettings, sample: Sample = None) -> dict[str, int]:
    """It goes on from what the run's journal holds."""
    examination = Examination(settings, sample, keeps_states=True)
    journal = Journal(run.journal, examination)
    with ShardWriter(run.images, journal.resume(run.images)) as shards:
        if journal.parts:
            print(f"Going on after record {examination.total:,}", file=sys.stderr)
        records = iter(progress(examination.accepted(), "ingest", "records", done=examination.counts["records"]))
        while store_part(islice(records, PART_RECORDS), shards, journal):
            pass
    check_rejected(rejections := examination.rejections(), examination.total, settings.max_rejected)
    remove_drafts(run.ingest)
    tables, content = [journal.table(part) for part in range(journal.parts)], hashlib.sha256()
    for table in tables:
        for position, key in scan_table(table).select("position", "key").collect().iter_rows():
            content.update(f"{position} {key}".encode())
    join_tables(tables, RECORD_SCHEMA, run.records, records=digest(content.digest()))
    write_table(rejections, run.unreadable)
    return {**examination.counts, "images": len(shards.rows), "rejected": len(rejections)}


def store_part(records: Iterable[Examined], shards: ShardWriter, journal: Journal) -> bool:
    """Whether there were any."""
    rows, stored, known = [], [], {}
    for record in records:
        stored += [row for image in record.new_images if (row := shards.add(image))]
        known.update(record.addresses)
        rows.append(record.row)
    if rows:
        shards.flush()
        write_rows(rows, RECORD_SCHEMA, journal.table(journal.parts), dict)
        journal.add_note(stored, known)
    return bool(rows)
