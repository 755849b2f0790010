"""A GPU against the CPU. These skip where there is none."""

from functools import partial

import numpy as np
import pytest
import torch

import visgain
from tests import flash_reference, tiny
from tests.benchmark_files import pope_file
from tests.parity import assert_matches_plain, plain_for
from tests.samples import many, read_lines, rows, write_json
from tests.scored_runs import VIG_RULE
from visgain.decoding.decode_step import DecodeStep
from visgain.models.flash_attention import compute_flash_attention
from visgain.models.float8 import MIN_CAPABILITY
from visgain.models.forward import token_losses
from visgain.models.loading import load_vlm
from visgain.models.trial import build_probe_rows
from visgain.settings import ModelSettings

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
EXACT = {"model.device": "cuda", "model.dtype": "float32"}
STEPS = {"train.batch_size": 3, "train.learning_rate": 1e-3}


@pytest.fixture(autouse=True)
def exact_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def gains(run):
    return np.concatenate([row["gains"] for row in rows(run.scores)])


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_gains_match_two_plain_passes_on_the_cpu(score, tiny_model, family, capsys):
    run = score(model=tiny_model(family), settings=EXACT | {"score.batch_tokens": 150})
    assert ("takes the plain path" in capsys.readouterr().err) == (family in tiny.PLAIN)
    assert_matches_plain(run, plain_for(tiny_model(family)))


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_defaults_keep_the_fast_path_and_the_gains(score, tiny_model, family, capsys):
    exact, run = (
        score(model=tiny_model(family), out="cpu"),
        score(model=tiny_model(family), settings={"model.device": "auto"}),
    )
    assert ("takes the plain path" in capsys.readouterr().err) == (family in tiny.PLAIN)
    assert 0.98 < np.corrcoef(gains(run), gains(exact))[0, 1] < 1


@pytest.mark.parametrize("method", ["full", "lora"])
def test_training_takes_the_same_steps(score, llava, method):
    visgain.select((run := score(model=llava)).root, settings=VIG_RULE)
    cpu, exact, usual = (
        visgain.train(run.root, method=method, overwrite=True, settings=STEPS | device)
        for device in ({"model.device": "cpu"}, EXACT, {"model.device": "cuda"})
    )
    assert len(cpu["loss"]) > 1
    assert exact["loss"] == pytest.approx(cpu["loss"], rel=0.01)
    assert usual["loss"] == pytest.approx(cpu["loss"], rel=0.05)


@pytest.mark.parametrize("decoding", ["greedy", "pai", "var"])
def test_answers_are_the_same(tmp_path, images, llava, decoding, monkeypatch):
    asked = [(name, text) for name in "abc" for text in ("Is there a star?", "Is there a red circle in the image?")]
    data = write_json(tmp_path / "q.json", [{"image": f"{n}.png", "text": text, "label": "no"} for n, text in asked])
    answers = []
    for name, device in {"cpu": {"model.device": "cpu"}, "cuda": EXACT}.items():
        monkeypatch.setenv("VISGAIN_CACHE", str(tmp_path / f"{name}-cache"))
        settings = device | {
            "generate.batch_size": 4,
            "generate.pai.layers": [0, None],
            "generate.var.layers": [0, None],
            "generate.var.dimensions": [3, 17],  # a random model has no sink dimension to find
            "generate.var.threshold": 1.3,
        }
        visgain.eval(llava, "pope", data, out=tmp_path / name, max_new_tokens=8, decoding=decoding, settings=settings)
        answers.append([row["text"] for row in read_lines(tmp_path / name / "pope.jsonl")])
    assert answers[0] == answers[1]
    assert len(set(answers[0])) > 1


@pytest.mark.parametrize(
    ("is_causal", "window", "key_lengths"), [(True, None, None), (True, 40, None), (False, None, [7, 150, 1])]
)
def test_flash_kernel_matches_the_cpu_reference(is_causal, window, key_lengths):
    generator = torch.Generator().manual_seed(0)
    shapes = (120, 4, 64), (360, 2, 64), (360, 2, 64)
    states = [torch.randn(shape, generator=generator).bfloat16() for shape in shapes]
    results = []
    for device in ("cpu", "cuda"):
        inputs = [tensor.detach().to(device).requires_grad_() for tensor in states]
        as_int32 = partial(torch.tensor, dtype=torch.int32, device=device)
        offsets = as_int32([0, 50, 119, 120]), as_int32([0, 50, 250, 360])
        options = {"is_causal": is_causal, "window": window, "key_lengths": key_lengths and as_int32(key_lengths)}
        with flash_reference.register_flash_reference():
            output = compute_flash_attention(*inputs, offsets, (69, 200), scaling=0.1, **options)
            gradients = () if key_lengths else torch.autograd.grad(output.square().sum(), inputs)
        results.append([output, *gradients])
    torch.testing.assert_close(*results, atol=0.05, rtol=0.03, check_device=False)


@pytest.mark.parametrize("family", tiny.FAST_FAMILIES)
def test_forward_pass_never_synchronizes_with_the_host(tiny_model, family):
    vlm = load_vlm(ModelSettings(name=str(tiny_model(family))))
    assert vlm.has_flash_attention
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.no_grad():
            losses = token_losses(vlm, build_probe_rows(vlm))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert losses.isfinite().all()


@pytest.mark.parametrize("family", ["idefics3", "llava_next", "gemma3", "qwen2_5_vl"])
def test_compiled_scoring_with_worker_processes_keeps_the_gains(score, images, tiny_model, family, capsys):
    torch.compiler.reset()
    records = many(images, 90)
    expected = score(records, tiny_model(family), out="cpu")
    settings = {"model.device": "cuda", "score.compile": True, "score.processes": 2, "score.batch_tokens": 1000}
    run = score(records, tiny_model(family), settings=settings)
    assert "Compiled in" in capsys.readouterr().err
    assert 0.98 < np.corrcoef(gains(run), gains(expected))[0, 1] < 1


@pytest.mark.parametrize(("method", "checkpointing"), [("full", True), ("lora", False)])
def test_compiled_training_takes_the_same_steps(score, llava, method, checkpointing, capsys):
    torch.compiler.reset()
    run = score(model=llava)
    settings = STEPS | {"train.gradient_checkpointing": checkpointing}
    expected, compiled = (
        visgain.train(run.root, method=method, overwrite=True, settings=settings | device)
        for device in ({"model.device": "cpu"}, {"model.device": "cuda", "train.compile": True})
    )
    assert "Compiled in" in capsys.readouterr().err
    assert compiled["loss"] == pytest.approx(expected["loss"], rel=0.05)


@pytest.mark.parametrize("family", tiny.FAST_FAMILIES)
def test_cuda_graph_replays_match_eager_decode_steps(tmp_path, tiny_model, family, monkeypatch, capsys):
    monkeypatch.setattr("visgain.decoding.slots.GROWTH", 5)  # so that the KV cache moves, and is captured again
    data = pope_file(tmp_path, 20)
    answers = []
    for name in ("graph", "eager"):
        monkeypatch.setenv("VISGAIN_CACHE", str(tmp_path / f"{name}-cache"))
        if name == "eager":
            monkeypatch.setattr(DecodeStep, "get_graphed_layers", lambda self, _: self.run_layers)
        settings = {"generate.batch_size": 6}
        visgain.eval(tiny_model(family), "pope", data, out=tmp_path / name, max_new_tokens=16, settings=settings)
        answers.append([row["text"] for row in read_lines(tmp_path / name / "pope.jsonl")])
    assert answers[0] == answers[1]
    assert len(set(answers[0])) > 1
    assert "note:" not in capsys.readouterr().err


def test_float8_scores_near_bfloat16_and_the_estimate_reports_it(score, images, llava, tmp_path):
    pytest.importorskip("torchao")
    if torch.cuda.get_device_capability() < MIN_CAPABILITY:
        pytest.skip("needs FP8 matrix units")
    records = many(images, 60)
    expected = score(records, llava, out="bfloat16", settings={"model.device": "cuda"})
    settings = {"model.device": "cuda", "model.dtype": "float8"}
    run = score(records, llava, settings=settings)
    assert run.done["from_cache"] == 0
    assert 0.8 < np.corrcoef(gains(run), gains(expected))[0, 1] < 0.9999
    estimate = visgain.estimate(tmp_path / "records.json", images, model=llava, settings=settings)
    difference = np.abs(gains(run) - gains(expected)).mean()
    assert estimate["float8"]["mean_gain_difference"] == pytest.approx(difference, rel=0.2)
