"""Expected failures give the cause and the remedy, and no traceback."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow.parquet
import pytest

import visgain
from tests.samples import MIXED, write_json
from visgain.errors import exit_on_error, one_line

TABLE = pl.DataFrame({"value": np.arange(100_000)})


@pytest.mark.parametrize(
    "write",
    [
        lambda path: path.write_text("text"),
        lambda path: TABLE.lazy().sink_parquet(path),
        lambda path: pyarrow.parquet.write_table(TABLE.to_arrow(), path),
    ],
)
def test_a_full_disk_is_named_whichever_library_meets_it(write, tmp_path):
    assert Path("/dev/full").is_char_device()
    (tmp_path / "out").symlink_to("/dev/full")  # never the device's own path: pyarrow removes what it failed to write
    with pytest.raises(SystemExit, match=r"(?s)No space left on device.*Free some space"), exit_on_error():
        write(tmp_path / "out")


@pytest.mark.parametrize(
    "use",
    [
        lambda path: visgain.check(path),
        lambda path: visgain.check(path.with_name("data.json"), path),
        lambda path: visgain.grade("pope", path, path),
        lambda path: visgain.explain(path, "What?", "This."),
        lambda path: visgain.init(path.with_name("work"), recipe="coco", source=path),
    ],
)
def test_a_path_that_is_there_but_out_of_reach_is_not_called_missing(use, tmp_path):
    write_json(tmp_path / "data.json", MIXED)
    (tmp_path / "loop").symlink_to("loop")  # a folder's mode would not stop root
    with pytest.raises(SystemExit, match="Too many levels of symbolic links"), exit_on_error():
        use(tmp_path / "loop")


def test_a_fault_of_ours_keeps_its_traceback():
    with pytest.raises(KeyError), exit_on_error():
        raise KeyError("position")


def test_a_quoted_message_loses_passwords_and_signatures():
    assert (
        one_line("no reply from\nhttps://me:hun/t@r2@host/x?sig=hunter2 . Down?")
        == "no reply from https://host/x . Down?"
    )


@pytest.mark.parametrize(
    ("code", "environment", "remedy"),
    [
        ("RepoNotFound", {}, "Check the name"),
        ("GatedRepo", {}, "Accept its terms"),
        ("RevisionNotFound", {}, "Check the revision"),
        (None, {"HF_HUB_OFFLINE": "1"}, "HF_HUB_OFFLINE forbids a download"),
    ],
)
def test_a_model_that_the_hub_does_not_give(tmp_path, images, serve, code, environment, remedy):
    hub = serve(lambda _: (404, {"error": "no"}, {"X-Error-Code": code}))
    own = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path / "hub"), "HF_TOKEN": "", **environment}
    data = write_json(tmp_path / "data.json", MIXED)
    command = [sys.executable, "-m", "visgain", "check", data, "--images", images, "--model", "lab/absent"]
    done = subprocess.run(command, env=os.environ | own, capture_output=True, text=True)
    assert done.returncode == 1
    assert "can't load the model 'lab/absent'" in done.stderr
    assert remedy in done.stderr.splitlines()[-1]
    assert "Traceback" not in done.stderr
