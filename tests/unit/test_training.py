import json
import shutil
from types import SimpleNamespace

import polars as pl
import pytest
import torch
from PIL import Image
from transformers import get_cosine_schedule_with_warmup

import visgain
from tests import tiny
from tests.gradients import assert_gradients_match_plain, assert_same_gradients, first_step, in_tower
from tests.plain import Plain
from tests.samples import DAMAGES, record, rows, write_json
from tests.scored_runs import VIG_RULE
from visgain import VisgainError
from visgain.data.shards import Shards
from visgain.models.loading import load_vlm
from visgain.settings import ModelSettings, parse_settings
from visgain.tables import read_facts, scan_table, write_table
from visgain.training import loss as loss_module
from visgain.training.train import train_arm

CPU = {"model.device": "cpu"}


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_masked_tokens_stay_in_the_input_and_add_no_loss_term(score, tiny_model, family, checkpointing, monkeypatch):
    monkeypatch.setattr("visgain.models.cpu.onednn_linear_wins", lambda: checkpointing)  # each kernel, on any processor
    assert_gradients_match_plain(score, tiny_model(family), micro_batch_size=3, gradient_checkpointing=checkpointing)


def test_one_batch_and_two_micro_batches_give_the_same_gradient(score, idefics3):
    # So unequal that a mean of the two micro-batches' means would be far off.
    run = score([record("a.png", "What?", "No"), record("b.png", "Describe it.", "A red circle and a star. " * 14)])
    visgain.select(run.root, keep=1, settings=VIG_RULE)
    whole_loss, whole = first_step(run, idefics3, micro_batch_size=2)
    split_loss, split = first_step(run, idefics3, micro_batch_size=1)
    assert split_loss == pytest.approx(whole_loss, rel=1e-5)
    assert_same_gradients(split, whole)


def test_a_trained_model_stops_unless_the_papers_literal_rule_masks_its_stop_tokens(score, images):
    run = score([record("a.png", "What?", "A red circle."), record("b.png", "What?", "Two blue squares.")])
    # As with real models at a tau above zero, the end of a turn gains less than tau.
    table = scan_table(run.scores).collect()
    gains = [[0.0 if stop else 1.0 for stop in stops] for stops in table["stops"]]
    facts = read_facts(run.scores)
    write_table(table.with_columns(vig=0.5, gains=pl.Series(gains)), run.scores, **facts)

    def answer_after_training(rule):
        visgain.select(run.root, keep=1, arm=rule, settings={f"arms.{rule}.tokens": rule})
        settings = {**CPU, "train.epochs": 60, "train.learning_rate": 0.01}
        trained = Plain(visgain.train(run.root, arm=rule, settings=settings)["path"])
        return trained.processor.decode(trained.answer("What?", Image.open(images / "a.png"), 30))

    assert answer_after_training("vig") == " A red circle.<end_of_utterance>"
    runs_on = answer_after_training("paper")
    assert runs_on.startswith(" A red circle.")
    assert "<end_of_utterance>" not in runs_on


@pytest.mark.parametrize("method", ["full", "lora"])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_result_loads_with_from_pretrained_and_only_the_tower_is_unchanged(
    score_and_mask, tiny_model, family, method
):
    model = tiny_model(family)
    run = score_and_mask(model=model)
    done = visgain.train(run.root, method=method, settings={**CPU, "train.batch_size": 4})
    assert (done["records"], done["steps"], done["images_encoded"]) == (7, 2, 0)  # scoring left the features

    trained = Plain(done["path"], tiling=True)  # no options: the checkpoint carries its own
    before, after = Plain(model).model.state_dict(), trained.model.state_dict()
    assert before.keys() == after.keys()
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert not any(map(in_tower, changed))
    assert {name for name in before if "q_proj.weight" in name and not in_tower(name)} <= changed
    assert any("connector" in name or "projector" in name or "merger" in name for name in changed)
    assert ("lm_head.weight" in changed) == (method == "full")
    assert not getattr(trained.processor.image_processor, "do_image_splitting", False)
    stop = rows(run.scores)[0]["token_ids"][-1]
    assert trained.processor.decode([stop]) in trained.processor.chat_template
    assert stop in trained.model.generation_config.eos_token_id
    assert json.loads((done["path"] / "training.json").read_text())["loss"] == done["loss"]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_saved_features_train_the_same_model_and_still_fit_it(score, idefics3, cache, dtype):
    settings = {**CPU, "model.dtype": dtype, "train.batch_size": 3, "train.learning_rate": 0.01}
    run = score(settings={"model.dtype": dtype})
    warm = visgain.train(run.root, arm="full", settings=settings)
    shutil.rmtree(cache)
    cold = visgain.train(run.root, arm="full", settings=settings)
    assert (warm["images_encoded"], cold["images_encoded"]) == (0, 3)
    assert warm["loss"] == pytest.approx(cold["loss"], rel=1e-4)
    base, trained = (load_vlm(ModelSettings(name=str(path), dtype=dtype)) for path in (idefics3, cold["path"]))
    assert base.vision_fingerprint == trained.vision_fingerprint
    assert base.fingerprint != trained.fingerprint


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_bfloat16_trains_with_no_saved_features_and_gives_about_the_same_loss(score, tiny_model, family):
    run = score(model=tiny_model(family))
    losses = [
        visgain.train(run.root, overwrite=True, settings={**CPU, "model.dtype": kind})["loss"]
        for kind in ("float32", "bfloat16")
    ]
    assert losses[1] == pytest.approx(losses[0], rel=0.02)


def test_training_cuts_a_long_record_where_scoring_did(score):
    long, short = record("a.png", "What?", "Red.", "More?", "A red circle. " * 30), record("a.png", "What?", "Red.")
    runs = [score([entry], out=out, settings={"model.max_length": 50}) for out, entry in (("a", long), ("b", short))]
    losses = [visgain.train(run.root, arm="full", settings=CPU)["loss"] for run in runs]
    assert losses[0] == losses[1]


def test_a_diverged_run_saves_no_model(score):
    run = score()
    with pytest.raises(VisgainError, match="not finite"):
        visgain.train(run.root, settings={**CPU, "train.learning_rate": 1e30, "train.batch_size": 1})
    assert not run.model("vig").exists()


class Stop(Exception):
    pass


@pytest.fixture
def stoppable(score, monkeypatch):
    """Trains 2 epochs of 3 uneven steps, with a checkpoint after each, and perhaps stops in one."""
    monkeypatch.setattr("visgain.training.checkpoints.MOST_TIME_SAVING", float("inf"))
    run = score()
    visgain.select(run.root, keep=1, settings=VIG_RULE)

    def train(stop_in=None, **changes):
        own = {"epochs": 2, "batch_size": 4, "micro_batch_size": 2, "checkpoint_minutes": 0, "learning_rate": 0.01}
        seen = []

        def on_loss(loss):
            seen.append(loss)
            if len(seen) == stop_in:
                raise Stop

        model = read_facts(run.scores)["settings"]["model"] | {"device": "cpu"}
        done = train_arm(run, "vig", parse_settings({"model": model, "train": own | changes}), on_loss, overwrite=True)
        assert seen == done["loss"]
        return done, (run.model("vig") / "model.safetensors").read_bytes()

    return train


@pytest.mark.parametrize(("method", "stop_in"), [("full", 2), ("full", 4), ("full", 6), ("lora", 5)])
def test_a_stopped_training_goes_on_to_the_same_bytes(stoppable, cache, capsys, method, stop_in):
    whole = stoppable(method=method)
    with pytest.raises(Stop):
        stoppable(stop_in, method=method)
    assert [path.name for path in cache.glob("checkpoints/*/*")] == [f"checkpoint-{stop_in - 1}"]
    assert stoppable(method=method) == whole
    assert f"Going on from step {stop_in - 1}" in capsys.readouterr().err
    assert list(cache.glob("checkpoints/*/")) == []


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_checkpoint_that_is_damaged_or_from_other_settings_is_not_used(stoppable, cache, capsys, damage):
    whole = stoppable()
    with pytest.raises(Stop):
        stoppable(3)
    stoppable(learning_rate=0.02)
    [tensors] = cache.glob("checkpoints/*/*/*.distcp")
    tensors.write_bytes(damage(tensors.read_bytes()))
    assert stoppable() == whole
    said = capsys.readouterr().err
    assert "Going on" not in said
    assert f"the checkpoint {tensors.parent} is damaged" in said


@pytest.fixture
def set_free_bytes(monkeypatch):
    return lambda count: monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=count))


@pytest.mark.parametrize(("free_bytes", "message"), [(1000, "the model needs"), (700_000, "checkpoints need")])
def test_a_short_disk_is_found_before_the_first_step(stoppable, set_free_bytes, free_bytes, message):
    set_free_bytes(free_bytes)
    with pytest.raises(VisgainError, match=message):
        stoppable(stop_in=1)


def test_checkpoints_can_be_switched_off(stoppable, set_free_bytes, cache):
    set_free_bytes(700_000)
    with pytest.raises(Stop):
        stoppable(3, checkpoint_minutes=None)
    assert list(cache.glob("checkpoints/*/*")) == []


def test_a_disk_that_fills_during_training_gets_a_warning(stoppable, set_free_bytes, cache, capsys, monkeypatch):
    monkeypatch.setattr("visgain.training.checkpoints.Checkpoints.resume", lambda _: set_free_bytes(0))
    with pytest.raises(Stop):
        stoppable(3)
    assert list(cache.glob("checkpoints/*/checkpoint-*")) == []
    assert "no checkpoint is saved" in capsys.readouterr().err


def test_a_generation_config_that_transformers_would_not_save_is_kept(score, idefics3, tmp_path):
    model = shutil.copytree(idefics3, tmp_path / "model")
    write_json(model / "generation_config.json", {"temperature": 0.2, "top_p": 0.9})
    path = visgain.train(score(model=model).root, settings=CPU)["path"]
    saved = json.loads((path / "generation_config.json").read_text())
    assert (saved["temperature"], saved["top_p"], bool(saved["eos_token_id"])) == (0.2, 0.9, True)


def test_the_steps_equal_those_of_a_plain_loop_with_the_usual_schedule(score, idefics3):
    run, steps = score(), 6
    own = {"train.epochs": steps, "train.learning_rate": 1e-3, "train.warmup": 0.4, "train.micro_batch_size": 2}
    done = visgain.train(run.root, arm="full", settings=CPU | own)

    plain, images, expected = Plain(idefics3), Shards(run.images), []
    weights = [weight for name, weight in plain.model.named_parameters() if not in_tower(name)]
    optimizer = torch.optim.AdamW(weights, 1e-3, weight_decay=0)
    schedule = get_cosine_schedule_with_warmup(optimizer, 2, steps)
    for _ in range(steps):
        terms = [plain.losses(row["turns"], list(map(images.image, row["images"])))[1] for row in rows(run.records)]
        (loss := torch.cat(terms).mean()).backward()
        assert torch.nn.utils.clip_grad_norm_(weights, 1) > 1
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        expected.append(loss.item())
    assert done["loss"] == pytest.approx(expected, rel=1e-5)
    torch.testing.assert_close(Plain(done["path"]).model.state_dict(), plain.model.state_dict(), atol=5e-5, rtol=0)


def test_micro_batch_tokens_limit_each_pass_and_change_no_step(score, monkeypatch):
    run = score()
    expected = visgain.train(run.root, arm="full", settings=CPU | {"train.batch_size": 5})
    lengths, token_losses = [], loss_module.token_losses

    def record_lengths(vlm, batch):
        lengths.append([len(row.tokens.ids) - 1 for row in batch])
        return token_losses(vlm, batch)

    monkeypatch.setattr(loss_module, "token_losses", record_lengths)
    settings = CPU | {"train.batch_size": 5, "train.micro_batch_tokens": 120}
    assert visgain.train(run.root, arm="full", settings=settings)["loss"] == pytest.approx(expected["loss"], rel=1e-5)
    assert 0 < max(sum(batch) for batch in lengths if len(batch) > 1) <= 120
    with pytest.raises(VisgainError, match="use micro_batch_size"):
        visgain.train(run.root, settings=settings | {"train.parallel": "fsdp"})
