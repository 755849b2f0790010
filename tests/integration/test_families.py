"""Each family of models against the plain computation, and the check that guards the fast path."""

import json
import shutil
from dataclasses import replace

import pytest
import torch

import visgain
from tests import tiny
from tests.parity import assert_answers_match_generate, assert_matches_plain, load_on_cpu, plain_for
from tests.samples import MIXED, picture, record, rows, write_json
from visgain import VisgainError
from visgain.models import families, loading

WITH_SYSTEM = record("b.png", "What?", "A star.", system="Be brief.")


@pytest.mark.parametrize(("reference", "batch_tokens"), [("blur", 100_000), ("grey", 150)])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_gains_match_two_plain_passes(score, tiny_model, family, reference, batch_tokens, capsys):
    settings = {"score.batch_tokens": batch_tokens}
    run = score([*MIXED, WITH_SYSTEM], tiny_model(family), reference=reference, settings=settings)
    assert ("takes the plain path" in capsys.readouterr().err) == (family in tiny.PLAIN)
    assert_matches_plain(run, plain_for(tiny_model(family)), reference)


PAN_AND_SCAN = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 16}


@pytest.mark.parametrize("reference", ["blur", "grey"])
@pytest.mark.parametrize(
    ("family", "options", "for_plain"),
    [
        ("idefics3", {}, {"tiling": True}),
        ("gemma3", PAN_AND_SCAN, PAN_AND_SCAN),
        ("smolvlm", {}, {"tiling": True}),
        ("internvl", {"crop_to_patches": False}, {"crop_to_patches": False}),
        (
            "qwen2_5_vl",
            {"min_pixels": 784, "max_pixels": 1600},
            {"size": {"shortest_edge": 784, "longest_edge": 1600}},
        ),
    ],
)
def test_image_options_take_effect(score, tiny_model, family, options, for_plain, reference, capsys):
    usual = score(model=tiny_model(family), reference=reference, out="usual")
    run = score(model=tiny_model(family), reference=reference, settings={"model.image_options": options})
    assert "plain path" not in capsys.readouterr().err
    assert_matches_plain(run, plain_for(tiny_model(family), **for_plain), reference)
    assert rows(run.scores)[1]["gains"] != pytest.approx(rows(usual.scores)[1]["gains"], abs=0.01)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_answers_match_generate(tmp_path, images, tiny_model, family):
    assert_answers_match_generate(tmp_path, tiny_model(family))


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_rounding_in_bfloat16_does_not_fail_the_check(tiny_model, family):
    assert (load_on_cpu(tiny_model(family), dtype="bfloat16").family is None) == (family in tiny.PLAIN)


def without_deepstack(model, features, grids):
    return model.visual.merger(torch.cat(features)[:, 0].contiguous())


@pytest.mark.parametrize(
    ("family", "fault", "reason"),
    [
        ("gemma3", {"bidirectional": False}, "losses differ by"),
        ("llava", {"project": lambda *_: torch.zeros(1)}, "failed with"),
        ("qwen2_5_vl", {"positions": None}, "losses differ by"),
        ("qwen3_vl", {"project": without_deepstack}, "losses differ by"),
    ],
)
def test_a_wrong_fast_path_gives_way_to_the_plain_one(score, tiny_model, monkeypatch, capsys, family, fault, reason):
    monkeypatch.setitem(families.FAMILIES, family, replace(families.FAMILIES[family], **fault))
    assert_matches_plain(score(model=tiny_model(family)), plain_for(tiny_model(family)))
    assert reason in capsys.readouterr().err
    assert load_on_cpu(tiny_model(family)).family is None
    assert reason in capsys.readouterr().err


def test_the_verdict_is_remembered_for_each_scorer(idefics3, tmp_path, monkeypatch):
    trials, trial = [], loading.fast_path_fault
    monkeypatch.setattr(loading, "fast_path_fault", lambda vlm, how: trials.append(vlm.name) or trial(vlm, how))
    other = tiny.save_idefics3(tmp_path / "other", seed=1)
    assert all(load_on_cpu(model).family for model in (idefics3, idefics3, other, other, idefics3))
    assert trials == [str(idefics3), str(other)]


@pytest.mark.parametrize("family", ["gemma3", "vipllava"])
def test_a_cut_never_goes_through_an_image(score, tiny_model, family):
    whole = record(["a.png", "b.png"], "<image>What?", "Red.", "<image>And this?", "Blue.")
    first, model = record("a.png", "<image>What?", "Red."), tiny_model(family)
    short = rows(score([first], model).scores)[0]
    length = plain_for(model).inputs(rows(score([first], model).records)[0]["turns"], [picture(0)]).input_ids.shape[1]
    for limit in (length, length + 20):  # the second falls inside the second image
        run = score([whole], model, out=str(limit), settings={"model.max_length": limit})
        assert rows(run.scores)[0]["cut"]
        assert rows(run.scores)[0]["gains"] == pytest.approx(short["gains"], abs=1e-4)
        assert visgain.train(run.root, settings={"model.device": "cpu"})["cut"] == 1
    with pytest.raises(VisgainError, match=f"too long: the first answer ends at token {length},"):
        score([whole], model, settings={"model.max_length": length - 1})


@pytest.mark.parametrize("family", ["idefics3", "vipllava"])
@pytest.mark.parametrize(("opening", "lead"), [("", "<think></think>"), ("<think></think><more>", "")])
def test_a_template_that_leads_only_the_last_answer_with_a_thought(score, tiny_model, family, opening, lead):
    stop = "</s>" if family == "vipllava" else "<end_of_utterance>"
    template = (
        "{% for m in messages %}{{ m['role'] }}:"
        "{% if loop.last and m['role'] == 'assistant' %}<think></think>{% endif %}"
        "{% for part in m['content'] %}{{ part['text'] or '<image>' }}{% endfor %}"
        + stop
        + "{% endfor %}{% if add_generation_prompt %}assistant:"
        + opening
        + "{% endif %}"
    )
    settings, turns = {"model.template": template, "model.max_length": 120}, ["What?", "Red.", "And?", "Yes."]
    records = [record("a.png", *turns), record("a.png", *turns, "More?", "A red circle. " * 60)]
    run = score(records, tiny_model(family), settings=settings)
    whole, cut = rows(run.scores)
    assert plain_for(tiny_model(family)).processor.decode(whole["token_ids"]) == f"Red.{stop}{lead}Yes.{stop}"
    assert cut["gains"] == pytest.approx(whole["gains"], abs=1e-4)
    assert visgain.train(run.root, arm="full", settings={"model.device": "cpu"})["cut"] == 1


def test_remote_code_runs_only_on_request_and_a_run_does_not_carry_that_on(score, idefics3, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path)
    model, ran = shutil.copytree(idefics3, tmp_path / "model"), tmp_path / "ran"
    (model / "own.py").write_text(
        f"from transformers import Idefics3Config as Config\nopen({str(ran)!r}, 'w').close()\nclass Own(Config): pass"
    )
    config = json.loads((model / "config.json").read_text())
    write_json(model / "config.json", config | {"model_type": "own", "auto_map": {"AutoConfig": "own.Own"}})
    with pytest.raises(VisgainError, match=r"runs code of its own.*model\.trust_remote_code"):
        score(model=model)
    assert not ran.exists()
    visgain.check(
        tmp_path / "records.json", tmp_path / "images", model=model, settings={"model.trust_remote_code": True}
    )
    assert ran.exists()
    run = score(settings={"model.trust_remote_code": True})
    with pytest.raises(VisgainError, match="runs code of its own"):
        visgain.train(run.root, model=model)
