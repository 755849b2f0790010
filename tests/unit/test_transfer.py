"""A scorer's gains in the tokens of another model."""

import json
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import visgain
from tests.parity import plain_for
from tests.samples import MIXED, record, rows
from tests.scored_runs import VIG_RULE
from visgain import VisgainError
from visgain.data.shards import Shards
from visgain.models.preprocessor import load_preprocessor
from visgain.scoring.results import gain_columns
from visgain.selection.transfer import cells, share_gains, transfer_entry, transferred_gains, transferred_run
from visgain.settings import ModelSettings

CPU = {"model.device": "cpu"}


def chat_of(model):
    return load_preprocessor(ModelSettings(name=str(model))).chat


@pytest.fixture(scope="module")
def chats(tiny_model):
    return [chat_of(tiny_model(family)) for family in ("idefics3", "llava", "gemma3")]


def test_gains_are_shared_by_the_characters_in_common():
    def spans(*pairs):  # in "red car", and then the stop token
        starts, ends = np.array([*pairs, (7, 7)]).T
        return cells(np.array([7]), np.zeros(len(starts), int), starts, ends, starts == 7)

    gains = np.array([3.0, 8.0, 5.0])
    assert share_gains(gains, spans((0, 3), (3, 7)), spans((0, 2), (2, 5), (5, 7))) == pytest.approx([2, 5, 4, 5])
    assert share_gains(gains, spans((0, 3), (3, 7)), spans((0, 7))) == pytest.approx([11, 5])
    assert share_gains(gains, spans((0, 3), (4, 7)), spans((0, 3), (3, 4), (4, 7))) == pytest.approx([3, 2, 6, 5])
    assert share_gains(gains, spans((0, 1), (1, 7)), spans((0, 1), (0, 1), (1, 7))) == pytest.approx([1.5, 1.5, 8, 5])


answer = st.lists(st.sampled_from([*"a \n.🐻棕é", "red", " circle", "The image"]), min_size=1, max_size=9)


@given(st.lists(answer.map("".join).map(str.strip).filter(bool), min_size=1, max_size=3), st.permutations(range(3)))
def test_each_answer_and_each_stop_keeps_its_sum(chats, answers, order):
    turns = [{"role": role, "text": text} for own in answers for role, text in (("user", "?"), ("assistant", own))]
    given_tokens, wanted = (chats[index].tokenize(turns) for index in order[:2])
    gains = np.random.default_rng(0).normal(size=len(given_tokens.places)).astype(np.float32)
    scored = {"turns": turns, **gain_columns(given_tokens, gains)}
    shared = transferred_gains(scored, wanted)
    assert np.bincount(wanted.turns, shared) == pytest.approx(np.bincount(given_tokens.turns, gains), abs=1e-5)
    assert shared[wanted.stops] == pytest.approx(gains[given_tokens.stops], abs=1e-5)
    assert (transferred_gains(scored, given_tokens) == gains).all()


@pytest.mark.parametrize("family", ["gemma3", "vipllava"])
def test_another_model_trains_on_its_own_tokens_with_its_own_tau(score, tiny_model, family):
    run, model = score(), tiny_model(family)
    own_tau = visgain.select(run.root, settings=VIG_RULE)["tau"]
    done = visgain.train(run.root, model=model, settings=CPU)

    before, after = (
        rows(run.scores),
        rows(transferred_run(run, chat := chat_of(model), transfer_entry(run, chat)).scores),
    )
    assert [sum(row["gains"]) for row in after] == pytest.approx([sum(row["gains"]) for row in before], abs=1e-4)
    assert [sum(row["losses"]) for row in after] == pytest.approx([sum(row["losses"]) for row in before], rel=1e-4)
    assert [len(row["gains"]) for row in after] != [len(row["gains"]) for row in before]
    ranked = sorted((row for row in after if row["gains"]), key=lambda row: -np.mean(row["gains"]))
    kept = ranked[: math.ceil(0.7 * len(ranked))]
    tau = np.mean(kept[-1]["gains"])
    assert json.loads(run.training_log("vig").read_text())["selection"]["tau"] == pytest.approx(tau) != own_tau

    plain, images, records, terms = plain_for(model), Shards(run.images), rows(run.records), []
    for row in [*kept, after[2]]:
        stored = records[row["position"]]
        ids, losses = plain.losses(stored["turns"], [images.image(key) for key in stored["images"]])
        assert row["token_ids"] in (ids, [])
        active = [gain >= tau or stop for gain, stop in zip(row["gains"], row["stops"], strict=True)]
        terms.append(losses[torch.tensor(active)] if active else losses)
    assert done["loss"] == pytest.approx([torch.cat(terms).mean().item()], rel=1e-4)


def test_records_that_the_other_model_cannot_take_are_listed_within_the_limit(score, tiny_model):
    unfit = [record("a.png", "What?", "It ends in <eos>."), record(["a.png"] * 12, "What?", "Red.")]
    run, model = score([MIXED[0], *unfit]), tiny_model("gemma3")
    settings = {**CPU, "model.max_length": 150, "train.batch_size": 1}
    with pytest.raises(VisgainError, match=r"can't take 1 of .* position 1: its text holds a control token"):
        visgain.train(run.root, arm="full", model=model, settings=settings)
    assert (
        visgain.train(run.root, arm="full", model=model, settings=settings | {"ingest.max_rejected": 1})["skipped"] == 2
    )
    assert json.loads(run.training_log("full").read_text())["skipped"]["2"].startswith("too long")
