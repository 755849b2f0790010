"""Inputs from the reference data that were once misread."""

import os
import subprocess
import sys

import pytest

import visgain
from tests.samples import SHARED, needs_shared, rows, values

pytestmark = needs_shared
CASES = SHARED / "cases"
POPE = "coco_pope_random.json"


@pytest.mark.parametrize(
    ("case", "data", "answers", "metric", "expected"),
    [
        ("pope-third-revision", ".", "answers.parquet", "f1", 100),
        *(("pope-label-column", POPE, name, "f1", 50) for name in ("response.csv", "prediction.xlsx", "text.jsonl")),
        ("reasoning-answers", POPE, "answers.jsonl", "f1", 100),
        ("mmbench-none-option", "table.tsv", "table.tsv", "circular", 100),
        ("mmbench-final-line", "table.tsv", "table.tsv", "circular", 100),
    ],
)
def test_answers_get_their_right_grade(case, data, answers, metric, expected):
    result = visgain.grade(
        case.partition("-")[0].replace("reasoning", "pope"), CASES / case / data, CASES / case / answers
    )
    assert (values(result)[metric], result["unparsed"]) == (expected, 0)


@pytest.mark.parametrize(
    ("data", "accepted_count", "rejected_count"),
    [
        ("image-in-turn/records.jsonl", 2, 0),
        ("other-image-key/records.jsonl", 3, 0),
        ("imagefolder", 2, 0),
        ("train-flag/records.jsonl", 0, 3),
        ("swift-objects/records.jsonl", 0, 2),
    ],
)
def test_records_are_scored_or_rejected(idefics3, data, accepted_count, rejected_count):
    result = visgain.check(CASES / data, model=idefics3)
    assert (result["to_score"], result["rejected"], result["text_only"]) == (accepted_count, rejected_count, 0)


@pytest.mark.parametrize("case", ["reasoning-field", "12-bit-grey"])
def test_equivalent_records_get_the_same_gains(idefics3, tmp_path, case):
    visgain.score(CASES / case / "records.jsonl", None, tmp_path / "run", model=idefics3)
    first, *others = (row["gains"] for row in rows(tmp_path / "run" / "scores.parquet"))
    assert others == [pytest.approx(first, abs=1e-4)] * 2


def test_an_ascii_locale_prints_the_table():
    command = [sys.executable, "-m", "visgain", "grade", "pope", "--data", POPE, "--answers", "answers.jsonl"]
    environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert b"| 50.0" in subprocess.check_output(command, cwd=CASES / "ascii-locale", env=environment)
