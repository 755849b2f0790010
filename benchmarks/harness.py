"""Run the baseline and visgain as users would, each in a process of its own, and compare what they give."""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from scipy.stats import spearmanr

WITHOUT_ONEDNN = "import torch; torch.backends.mkldnn.enabled = False; import visgain.__main__"
Scores = list[dict[str, Any]]


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("baseline", type=Path, help="the folder with plain_vig.py, make_mix.py and mix64.json")
    parser.add_argument("images", type=Path, help="the folder of photographs that those records name")
    return parser


def format_scoring_image_options(model: str) -> str:
    """Return a value for --set that gives `visgain eval` the tiling that scoring and the baselines use."""
    from visgain.models.preprocessor import load_preprocessor
    from visgain.settings import ModelSettings

    return f"model.image_options={json.dumps(load_preprocessor(ModelSettings(name=model)).image_options)}"


def output_of(*command: object, **environment: str) -> str:
    done = subprocess.run(
        list(map(str, command)), env=os.environ | environment, capture_output=True, text=True, check=False
    )
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def rate_of(*command: object, **environment: str) -> float:
    """Both scorers end by printing their rate, with model loading left out."""
    return float(re.findall(r"([\d.]+) records/s", output_of(sys.executable, *command, **environment))[-1])


def measure(label: str, *command: object, last_lines: int = 1) -> None:
    """Prints the time and peak memory of Python with these arguments, and the last lines that it printed."""
    started = time.perf_counter()
    # Through a small process, since a child's peak starts from that of the process that forked it.
    spawn = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], check=True); print(r.getrusage(-1)[2])"
    *printed, peak = output_of(sys.executable, "-c", spawn, sys.executable, *command).splitlines()
    said = printed[::-1][:last_lines][::-1]
    print(f"  {label}: {time.perf_counter() - started:.1f} s, {int(peak) / 1e6:.2f} GB", *said, sep="; ", flush=True)


def run_baseline(baseline: Path, records: Path, images: Path, batch: int, *options: str) -> tuple[float, Scores]:
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "gains.jsonl")
        rate = rate_of(baseline / "plain_vig.py", records, images, out, "--batch", batch, *options)
        return rate, [json.loads(line) for line in out.read_text().splitlines()]


def run_visgain(records: Path, images: Path, *options: str, onednn: bool = True) -> tuple[float, Scores]:
    """With a cold cache. The rate includes ingest and blur."""
    with tempfile.TemporaryDirectory() as scratch:
        program = ["-m", "visgain"] if onednn else ["-c", WITHOUT_ONEDNN]
        command = [*program, "score", records, "--images", images, "--out", Path(scratch, "run"), *options]
        rate = rate_of(*command, VISGAIN_CACHE=str(Path(scratch, "cache")))
        return rate, pl.read_parquet(Path(scratch, "run", "scores.parquet")).to_dicts()


def agreement(ours: Scores, theirs: Scores) -> str:
    if [row["token_ids"] for row in ours] != [row["token_ids"] for row in theirs]:
        sys.exit("the two scorers disagree on the answer tokens")
    gains, expected = (np.concatenate([row["gains"] for row in rows]) for rows in (ours, theirs))
    vig, expected_vig = ([row["vig"] for row in rows] for rows in (ours, theirs))
    difference = np.abs(gains - expected)
    return (
        f"gains differ by {difference.mean():.5f} on average and {difference.max():.5f} at most; "
        f"rank correlation {spearmanr(vig, expected_vig).statistic:.4f}"
    )
