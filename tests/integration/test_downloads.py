"""Assets and hub data sets, from servers on loopback."""

import hashlib
import json
import os
import subprocess
import sys

import pytest

from tests.benchmark_files import DOCVQA, on_the_hub
from tests.samples import values, write_json
from tests.servers import hub_of
from visgain import VisgainError
from visgain.evaluation.downloads import Asset
from visgain.evaluation.grading import Grading
from visgain.hub import is_hub_name

SCRIPT = b"import nothing_that_exists\nrubric = 'Judge {}.'\n"
ASSET = Asset("lab/scorer", "abc123", "eval/score.py", hashlib.sha256(SCRIPT).hexdigest(), variable="rubric")


@pytest.fixture
def github(serve, monkeypatch):
    def start(*replies):
        remaining = iter(replies)
        server = serve(lambda _: next(remaining))
        monkeypatch.setattr("visgain.evaluation.downloads.GITHUB", server.url)
        return server

    return start


def test_an_asset_is_fetched_once_at_its_commit_and_again_if_the_copy_is_damaged(github, cache):
    server, grading = github((200, SCRIPT), (200, SCRIPT)), Grading("official", None, None)
    assert grading.asset(ASSET) == grading.asset(ASSET) == "Judge {}."
    assert [request.path for request in server.requests] == ["/lab/scorer/abc123/eval/score.py"]
    assert grading.used == {"score.py": {"sha256": ASSET.sha256, "pinned": True}}
    next(cache.rglob("score.py")).write_text("rubric = 'Changed'")
    assert grading.asset(ASSET) == "Judge {}."


@pytest.mark.parametrize(("reply", "cause"), [((200, SCRIPT + b"#"), "checksum is wrong"), ((404, b""), "HTTPError")])
def test_a_bad_download_is_refused_and_not_kept(github, cache, reply, cause):
    github(reply)
    with pytest.raises(VisgainError, match=f"{cause}.*--assets"):
        Grading("official", None, None).asset(ASSET)
    assert [path for path in cache.rglob("*") if path.is_file()] == []


def test_a_users_own_asset_is_taken_and_marked(tmp_path):
    (tmp_path / "score.py").write_text("rubric = 'Mine'")
    grading = Grading("official", tmp_path, None)
    assert (grading.asset(ASSET), grading.used["score.py"]["pinned"]) == ("Mine", False)
    (tmp_path / "score.py").write_text("rubric = open('x').read()")
    with pytest.raises(VisgainError, match="does not set `rubric` to a constant"):
        grading.asset(ASSET)


def test_a_path_is_never_taken_for_a_hub_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    names = ["hub", "lab/docs", "lab/docs@v1", "data", "data/mistyped", "/lab/docs", "val.json", "~/docs"]
    assert list(filter(is_hub_name, names)) == names[:3]


def test_grade_reads_only_the_needed_files_of_a_hub_data_set(tmp_path, serve):
    files = on_the_hub("docvqa") | {"DocVQA/test-00000-of-00001.parquet": b"large", "loader.py": b"raise"}
    hub = serve(hub_of("lmms-lab-encoder/DocVQA", files))
    answers = write_json(tmp_path / "a.json", [row | {"answer": row["answers"][0]} for row in DOCVQA])

    def grade(data):
        command = [sys.executable, "-m", "visgain", "grade", "docvqa", "--data", data, "--answers", answers, "--json"]
        on_loopback = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "hf"), "HF_HUB_CACHE": str(tmp_path / "hub")}
        return subprocess.run(
            command, env=os.environ | on_loopback | {"HF_TOKEN": ""}, capture_output=True, text=True, cwd=tmp_path
        )

    assert values(json.loads(grade("hub").stdout))["anls"] == 100
    fetched = {request.path.rpartition("/")[2] for request in hub.requests if "/resolve/" in request.path}
    assert fetched == {"validation-00000-of-00001.parquet"}
    assert grade("lmms-lab-encoder/DocVQA@v2").returncode == 0
    assert any(request.path.endswith("/revision/v2") for request in hub.requests)
    refused = grade("nobody/nothing")
    assert (refused.returncode, refused.stdout) == (1, "")
    assert "error: nobody/nothing is no path here" in refused.stderr
