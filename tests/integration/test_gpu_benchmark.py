"""The benchmark that is meant for a GPU, at a size that a CPU manages."""

import sys

import pytest

from benchmarks.gpu import __main__ as gpu
from visgain.scoring import engine

ARGUMENTS = ["gpu", "--architectures", "tiny", "--records", "16"]


def test_benchmark_times_every_task_beside_stock(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [*ARGUMENTS, "--tasks", *gpu.TASKS, "host"])
    gpu.main()
    output = capsys.readouterr().out
    assert (output.count("x stock"), output.count("no model work")) == (len(gpu.TASKS), 1)


def test_benchmark_fails_for_a_scorer_that_disagrees(monkeypatch):
    token_losses = engine.token_losses
    monkeypatch.setattr(sys, "argv", [*ARGUMENTS, "--tasks", "grey"])
    monkeypatch.setattr(engine, "token_losses", lambda *arguments: token_losses(*arguments) * 1.1)
    with pytest.raises(SystemExit, match="further from float32"):
        gpu.main()
