"""Time and peak memory of the steps that need no model, on generated data shaped like the LLaVA-1.5 mix."""

import argparse
import io
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow
import pyarrow.parquet
from PIL import Image

from benchmarks.harness import measure
from visgain.run import Run
from visgain.tables import read_facts, scan_table, table_metadata

MIX_RECORDS, TEXT_ONLY, TOKENS, RECORDS_PER_IMAGE = 665_298, 40_688, 60e6, 1.79
SOURCES = ("coco", "gqa", "ocr_vqa", "textvqa", "vg")
INGEST = (
    "import sys; from visgain.data.ingest import ingest; from visgain.run import Run; from visgain import settings;"
    "ingest(Run(sys.argv[1]), settings.IngestSettings(data=sys.argv[2:]))"
)


def write_data(path: Path, count: int) -> None:
    """Each image is a 32 px JPEG with bytes of its own, so the time leaves out most of real decoding."""
    random, jpeg = np.random.default_rng(0), io.BytesIO()
    Image.effect_noise((32, 32), 40).convert("RGB").save(jpeg, "JPEG")
    images = round(count * (1 - TEXT_ONLY / MIX_RECORDS) / RECORDS_PER_IMAGE)
    words = " ".join("".join(map(chr, random.integers(97, 123, length))) for length in random.integers(2, 8, 200_000))
    shown = 0
    with path.open("w") as file:
        for position in range(count):
            turns = []
            for start in random.integers(0, len(words) - 200, random.integers(1, 10)).tolist():
                turns += [{"from": "human", "value": words[start : start + 60]}]
                turns += [{"from": "gpt", "value": words[start + 60 : start + 145]}]
            entry: dict[str, object] = {"id": position, "conversations": turns}
            if random.random() > TEXT_ONLY / MIX_RECORDS:
                number, shown = shown % images, shown + 1
                entry["image"] = name = f"{SOURCES[number % len(SOURCES)]}/{number // 50_000}/{number}.jpg"
                if shown <= images:
                    (path.parent / name).parent.mkdir(parents=True, exist_ok=True)
                    (path.parent / name).write_bytes(jpeg.getvalue() + name.encode())
            file.write(("," if position else "[") + json.dumps(entry))
        file.write("]")


def write_scores(run: Run) -> None:
    random, writer = np.random.default_rng(0), None
    shape = {"scored": pl.col("images").list.len() > 0, "answers": pl.col("turns").list.len() // 2}
    records = scan_table(run.records).select("position", "id", **shape).collect(engine="streaming")
    for part in records.iter_slices(16384):
        lengths = random.geometric((MIX_RECORDS - TEXT_ONLY) / TOKENS, len(part)) * part["scored"].to_numpy()
        offsets = np.append(0, lengths.cumsum())
        # Each answer gets an even share of the tokens, and each token an even share of its 80 characters.
        index, length, answers = (np.repeat(each, lengths) for each in (offsets[:-1], lengths, part["answers"]))
        answer, rest = np.divmod((np.arange(offsets[-1]) - index) * answers, length)
        flat = {
            "token_ids": random.integers(0, 32000, len(rest), np.int32),
            "gains": random.laplace(0.1, 0.5, len(rest)).astype(np.float32),
            "losses": random.exponential(1.5, len(rest)).astype(np.float32),
            "token_turns": (2 * answer + 1).astype(np.int32),
            "starts": (80 * rest // length).astype(np.int32),
            "ends": np.minimum(80 * (rest + answers) // length, 80).astype(np.int32),
            "stops": rest + answers >= length,
        }
        lists = {name: pl.Series(pyarrow.ListArray.from_arrays(offsets, values)) for name, values in flat.items()}
        vig = lists["gains"].list.mean().cast(pl.Float64)
        table = part.drop("scored", "answers").with_columns(vig=vig, **lists, cut=False).to_arrow()
        writer = writer or pyarrow.parquet.ParquetWriter(run.scores, table.schema, compression="zstd")
        writer.write_table(table)
    assert writer
    writer.add_key_value_metadata(table_metadata(records=read_facts(run.records)["records"], scores="", settings={}))
    writer.close()
    shutil.copyfile(run.unreadable, run.rejected)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--copies", type=int, default=1, help="of the mix's records; they share its images")
    copies = parser.parse_args().copies
    with tempfile.TemporaryDirectory() as scratch:
        files, run = [Path(scratch, f"{copy}.json") for copy in range(copies)], Run(Path(scratch, "run"))
        write_data(files[0], MIX_RECORDS)
        for path in files[1:]:
            path.hardlink_to(files[0])
        print(f"{copies * MIX_RECORDS:,} records, {copies * files[0].stat().st_size / 1e9:.2f} GB of JSON", flush=True)
        measure("ingest", "-c", INGEST, run.root, *files)
        write_scores(run)
        select = ["-m", "visgain", "select", run.root]
        measure("select and mask", *select)
        measure("the paper's rule", *select, "--arm", "paper")
        measure("by source", *select, "--keep", 0.7, "--by-source")
        measure("by budget", *select, "--budget", round(copies * TOKENS / 3))
        measure("export to llava", "-m", "visgain", "export", run.root, "--to", "llava", "--out", run.root / "out")
        measure("report", "-m", "visgain", "report", run.root)
        print(f"  the report has {run.report.stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
