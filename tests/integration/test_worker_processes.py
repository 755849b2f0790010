"""Preprocessing in worker processes, with results read one batch late, as on a GPU."""

import os
import signal
import subprocess
import sys

import psutil
import pytest
import torch

import visgain
from tests.samples import MIXED, assert_same_scores, many, record, rows
from visgain import VisgainError
from visgain.errors import Damaged
from visgain.locks import if_free
from visgain.models import features, process_pool
from visgain.models.process_pool import ProcessPool
from visgain.scoring import engine

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


@pytest.mark.parametrize("reference", ["blur", "grey"])
def test_pipelined_scoring_matches_threads(score, images, tmp_path, monkeypatch, reference):
    records = [*many(images, 60), *MIXED, record("a.png", "<pad>", "Rejected.")]
    expected = score(records, out="expected", reference=reference)
    monkeypatch.setenv("VISGAIN_CACHE", str(tmp_path / "empty"))
    for limits in (engine.CHUNKS_AHEAD, engine.PENDING_BATCHES, features.MAX_PENDING_WRITES):
        monkeypatch.setitem(limits, "cpu", limits["cuda"])
    monkeypatch.setitem(engine.CHUNK_PIXELS, "cpu", 100_000)
    children = set(psutil.Process().children())
    run = score(records, reference=reference, settings={"score.processes": 2, "score.batch_tokens": 300})
    assert_same_scores(run, expected)
    assert rows(run.rejected) == rows(expected.rejected) != []
    assert set(psutil.Process().children()) <= children
    assert visgain.train(run.root, arm="full", settings={"model.device": "cpu"})["images_encoded"] == 0


def make_tensors(length):
    values = torch.arange(length)
    return {"pid": os.getpid(), "tensors": [values[:3].byte(), values.bfloat16().expand(2, -1).T, values[:0]]}


@pytest.mark.parametrize("length", [5, 5000], ids=["in the buffer", "past the buffer"])
def test_pool_returns_tensors_of_any_size(monkeypatch, length):
    monkeypatch.setattr(process_pool, "BUFFER_BYTES", 4096)
    pool = ProcessPool(make_tensors, 2, pin_memory=False)
    results = [pool(length + index) for index in range(20)]  # each buffer is reused
    for index, result in enumerate(results):
        assert result["pid"] != os.getpid()
        torch.testing.assert_close(result["tensors"], make_tensors(length + index)["tensors"])


def test_pool_raises_a_workers_error_and_names_its_death():
    def fail(should_die):
        if should_die:
            os.kill(os.getpid(), signal.SIGKILL)
        raise Damaged("shard 7")

    pool = ProcessPool(fail, 1, pin_memory=False)
    with pytest.raises(Damaged, match="shard 7"):
        pool(False)
    with pytest.raises(VisgainError, match=r"preprocessing worker \d+ died"):
        pool(True)


def test_workers_keep_no_lock_that_the_parent_released(tmp_path):
    with if_free(tmp_path / "lock"):
        pool = ProcessPool(abs, 1, pin_memory=False)
    with if_free(tmp_path / "lock") as is_free:
        assert is_free
    assert pool(-1) == 1


def test_workers_exit_when_the_parent_is_killed():
    program = (
        "from visgain.models.process_pool import ProcessPool\n"
        "pool = ProcessPool(abs, 2, False)\n"
        "print(pool(-1), flush=True)\n"
        "input()"
    )
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        assert parent.stdout.readline() == b"1\n"
        assert len(psutil.Process(parent.pid).children()) == 2
        parent.kill()
        assert parent.communicate(timeout=60)[0] == b""  # the workers have the pipe open until they exit
