"""Compiled layers: one graph for all lengths, and the check that falls back to eager."""

from types import SimpleNamespace

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters

import visgain
from tests import tiny
from tests.parity import assert_answers_match_generate, assert_matches_plain, plain_for
from tests.samples import MIXED, record
from visgain.models import compilation, views
from visgain.models.compile_check import should_compile

COMPILED = {"score.compile": True}
LONG_QUESTIONS = [record("abc"[length % 3] + ".png", "What? " * length, "Red. " * length) for length in range(1, 12)]


@pytest.fixture
def use_backend(monkeypatch):
    """Replaces Inductor, which is slow to run and is tested on a GPU."""

    def set_backend(backend):
        monkeypatch.setattr(compilation, "compile_function", lambda function: torch.compile(function, backend=backend))
        return backend

    torch.compiler.reset()
    counters.clear()
    monkeypatch.setattr("visgain.models.cpu.onednn_linear_wins", lambda: False)
    monkeypatch.setitem(views.TILES_AT_ONCE, "cpu", 32)
    monkeypatch.setitem(views.PATCHES_AT_ONCE, "cpu", 32768)
    return set_backend


@pytest.mark.parametrize("family", tiny.FAST_FAMILIES)
def test_scoring_compiles_each_layer_kind_once_without_graph_breaks(
    score, tiny_model, family, flash_calls, use_backend, capsys
):
    counter = use_backend(CompileCounterWithBackend("eager"))
    run = score([*MIXED, *LONG_QUESTIONS], tiny_model(family), settings={**COMPILED, "score.batch_tokens": 400})
    assert "Compiled in" in capsys.readouterr().err
    assert_matches_plain(run, plain_for(tiny_model(family)))
    assert not counters["graph_break"]
    # The vision layer, the decoder layer and the last layer, which the tiny Qwen3-VL's DeepStack needs in full. Gemma
    # has a sliding-window layer too.
    assert counter.frame_count == {"qwen3_vl": 2, "gemma3": 4}.get(family, 3)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_training_compiles_once_and_takes_the_same_steps(score, llava, flash_calls, use_backend, checkpointing):
    counter = use_backend(CompileCounterWithBackend("aot_eager"))
    run = score(LONG_QUESTIONS, llava, settings={"score.feature_budget_gb": 0})
    settings = {"train.batch_size": 4, "train.learning_rate": 0.01, "train.gradient_checkpointing": checkpointing}
    eager, compiled = (
        visgain.train(run.root, arm="full", method="lora", settings={**settings, "train.compile": mode})["loss"]
        for mode in (False, True)
    )
    assert compiled == pytest.approx(eager, rel=1e-4)
    assert (counter.frame_count, dict(counters["graph_break"])) == (2, {})


def test_prefill_and_decode_share_one_graph(tmp_path, images, llava, flash_calls, use_backend):
    counter = use_backend(CompileCounterWithBackend("eager"))
    assert_answers_match_generate(tmp_path, llava, {"generate.compile": True})
    assert (counter.frame_count, dict(counters["graph_break"])) == (2, {})


def fail_to_compile(graph, inputs):
    raise RuntimeError("no C compiler")


def double_outputs(graph, inputs):
    return lambda *arguments: [2 * output for output in graph(*arguments)]


@pytest.mark.parametrize(("backend", "reason"), [(fail_to_compile, "no C compiler"), (double_outputs, "losses differ")])
def test_failed_compilation_falls_back_to_eager(score, llava, use_backend, backend, reason, capsys):
    use_backend(backend)
    assert_matches_plain(score(model=llava, settings=COMPILED), plain_for(llava))
    assert reason in capsys.readouterr().err


def test_wrong_compiled_gradient_falls_back_to_eager(score, llava, flash_calls, use_backend, capsys):
    def double_gradients(graph, inputs):
        return lambda *arguments: [2 * output - output.detach() for output in graph(*arguments)]

    use_backend(double_gradients)
    run = score(model=llava)
    settings = {"train.batch_size": 3, "train.learning_rate": 0.01}
    eager, fallback = (visgain.train(run.root, settings={**settings, "train.compile": mode}) for mode in (False, True))
    assert "gradient differs" in capsys.readouterr().err
    assert fallback["loss"] == eager["loss"]


@pytest.mark.parametrize(
    ("mode", "has_flash_attention", "record_count", "expected"),
    [
        ("auto", True, 665_000, True),
        ("auto", True, 500, False),
        ("auto", False, 665_000, False),
        (True, False, 1, True),
        (True, True, 0, False),
        (False, True, 665_000, False),
    ],
)
def test_should_compile_for_a_7b_model(mode, has_flash_attention, record_count, expected):
    model = SimpleNamespace(num_parameters=lambda: 7e9)
    vlm = SimpleNamespace(family=object(), model=model, has_flash_attention=has_flash_attention)
    assert should_compile(vlm, mode, record_count) == expected
