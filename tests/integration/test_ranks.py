"""Two real gloo ranks train the model that one process trains."""

import json
import os
import shutil
import socket
import subprocess
import sys

import numpy as np
import psutil
import pytest
import torch
from safetensors.torch import load_file

import visgain
from tests.samples import MIXED, record
from tests.scored_runs import VIG_RULE
from visgain import VisgainError
from visgain.models.preprocessor import load_preprocessor
from visgain.selection.kept import Kept
from visgain.settings import ModelSettings, parse_settings
from visgain.tables import read_facts
from visgain.training.examples import Examples
from visgain.training.train import train_arm

TEXT = [record(None, "What is it?", "A star. " * length) for length in (1, 2, 3, 40)]
# 13 records, so the last step has one, and a rank has none.
SETTINGS = {"batch_size": 3, "micro_batch_size": 1, "epochs": 2, "learning_rate": 1e-3}


def train(run, on_loss=lambda _: None, dtype="float32", **changes):
    model = read_facts(run.scores)["settings"]["model"] | {"device": "cpu", "dtype": dtype}
    done = train_arm(run, "vig", parse_settings({"model": model, "train": SETTINGS | changes}), on_loss, overwrite=True)
    return done, load_file(run.model("vig") / "model.safetensors")


def assert_same_training(actual, expected, tolerance=1e-4):
    (done, weights), (expected_done, expected_weights) = actual, expected
    assert done["loss"] == pytest.approx(expected_done["loss"], rel=tolerance)
    assert (done["cut"], done["skipped"]) == (expected_done["cut"], expected_done["skipped"])
    torch.testing.assert_close(weights, expected_weights, atol=tolerance, rtol=tolerance)


@pytest.fixture
def selected(score, tiny_model):
    def select(family="idefics3"):
        long = record("a.png", "What?", "Red.", "More?", "A red circle. " * 200)
        run = score([*MIXED[:8], long, *TEXT], model=tiny_model(family))
        visgain.select(run.root, keep=1, settings=VIG_RULE)
        return run

    return select


def test_the_shares_hold_each_record_once_and_include_the_awkward_ones(selected, idefics3):
    examples = Examples(Kept(selected(), "vig", load_preprocessor(ModelSettings(name=str(idefics3))), 0), None, None)
    steps = examples.steps(SETTINGS["batch_size"], SETTINGS["epochs"], seed=0)
    shares = [[np.concatenate(examples.share(step, rank, 2, 1)) for rank in range(2)] for step in steps]
    assert sorted(np.concatenate([own for pair in shares for own in pair])) == sorted([*range(13)] * 2)
    images = [[examples.table[own]["images"].list.len().sum() if len(own) else None for own in pair] for pair in shares]
    assert any(None in pair for pair in images)
    assert any(0 in pair and any(pair) for pair in images)  # only text on one rank, and an image on the other


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llava", {"parallel": "ddp", "method": "lora"}),
        ("llava_next", {"parallel": "fsdp", "gradient_checkpointing": True}),
        ("qwen3_vl", {"parallel": "fsdp"}),
    ],
    ids=["ddp-lora", "fsdp", "fsdp-qwen"],
)
def test_two_ranks_equal_one_process(selected, family, changes):
    run, seen = selected(family), []
    expected = train(run, **changes)
    assert_same_training(train(run, seen.append, processes=2, **changes), expected)
    assert seen == pytest.approx(expected[0]["loss"], rel=1e-4)


def test_two_ranks_learn_the_same_soft_image(selected):
    run, changes, found = selected("llava"), {"parallel": "fsdp", "method": "lora", "epochs": 4}, []
    visgain.select(run.root, keep=1, settings=VIG_RULE | {"arms.vig.lacing": True})
    for other in ({"learning_rate": 1e-9}, {}, {"processes": 2}):
        done, weights = train(run, **changes, **other)
        found.append((done, weights | load_file(run.model("vig") / "soft_image.safetensors")))
    assert_same_training(found[2], found[1])
    assert (found[0][1]["soft_image"] - found[1][1]["soft_image"]).abs().max() > 1e-3


def test_fsdp_with_lora_in_bfloat16_is_close_to_one_process(selected):
    run, changes = selected(), {"dtype": "bfloat16", "method": "lora", "parallel": "fsdp"}
    assert_same_training(train(run, processes=2, **changes), train(run, **changes), tolerance=0.02)


def test_after_a_rank_is_killed_another_number_of_ranks_goes_on(selected, cache, capsys, monkeypatch):
    run, many_steps = selected(), {"epochs": 8, "checkpoint_minutes": 0, "learning_rate": 1e-4}
    expected = train(run, **many_steps)

    def kill_a_rank(_):
        if list(cache.glob("checkpoints/*/*/visgain.json")) and not killed:
            killed.extend(each for each in psutil.Process().children(True) if each.cmdline()[1:3] == command)
            killed[-1].kill()

    killed, command = [], ["-m", "visgain.training.rank"]
    with pytest.raises(VisgainError, match=r"rank . died with status 137"):
        train(run, kill_a_rank, processes=2, parallel="fsdp", **many_steps)
    assert psutil.wait_procs(killed, timeout=30)[1] == []
    capsys.readouterr()
    assert_same_training(train(run, **many_steps), expected)
    assert "Going on from step" in capsys.readouterr().err


def test_a_ranks_error_keeps_its_message(selected):
    with pytest.raises(VisgainError, match=r"^the loss or its gradient is not finite"):
        train(selected(), processes=2, learning_rate=1e30)


def test_the_command_runs_on_two_nodes_under_torchrun(selected):
    run = selected()
    expected = train(run)
    shutil.rmtree(run.model("vig"))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1"]
    command = ["-m", "visgain", "train", run.root, "--set=model.device=cpu"]
    command += [f"--set=train.{name}={value}" for name, value in SETTINGS.items()]
    own = {"env": os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}, "stdout": subprocess.PIPE}
    nodes = [
        subprocess.Popen([*launcher, f"--master-port={port}", f"--node-rank={n}", *command], **own) for n in (0, 1)
    ]
    assert [b"The model is in" in node.communicate(timeout=600)[0] for node in nodes] == [True, False]
    assert [node.returncode for node in nodes] == [0, 0]
    log = json.loads(run.training_log("vig").read_text())
    assert_same_training(
        (expected[0] | {"loss": log["loss"]}, load_file(run.model("vig") / "model.safetensors")), expected
    )
