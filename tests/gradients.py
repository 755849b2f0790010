"""Compare the gradient of a training step with the plain model's."""

from unittest.mock import patch

import pytest
import torch

import visgain
from tests.parity import plain_for
from tests.samples import rows
from tests.scored_runs import VIG_RULE
from visgain.data.shards import Shards
from visgain.models.features import Features
from visgain.models.loading import load_vlm
from visgain.selection.kept import Kept
from visgain.settings import ModelSettings, TrainSettings
from visgain.training.examples import Examples
from visgain.training.ranks import Ranks
from visgain.training.steps import Tuner
from visgain.training.weights import unfreeze


def first_step(run, model, **settings):
    """The loss and the gradients that the optimiser is handed, with all records in one step."""
    vlm = load_vlm(ModelSettings(name=str(model), device="cpu"))
    settings = TrainSettings(batch_size=12, **settings)
    unfreeze(vlm, settings)
    examples = Examples(Kept(run, "vig", vlm, 0), Features(vlm, 0), Shards(run.images).image)
    tuner, gradients = Tuner(vlm, examples, settings, 0, Ranks(vlm.device)), {}
    tuner.optimizer.register_step_pre_hook(
        lambda *_: gradients.update({n: p.grad.clone() for n, p in vlm.model.named_parameters() if p.grad is not None})
    )
    with patch("visgain.training.steps.MOST_GRADIENT", float("inf")):  # clipping would hide a wrong scale
        [loss] = tuner.run()
    return loss, gradients


def in_tower(name):
    return name.startswith(("model.vision", "model.visual")) and "merger" not in name


def assert_same_gradients(actual, expected):
    assert actual.keys() == expected.keys()
    for name, gradient in expected.items():
        torch.testing.assert_close(actual[name], gradient, atol=2e-5, rtol=1e-3, msg=name)


def assert_gradients_match_plain(score, model, **settings):
    run = score(model=model)
    selected = visgain.select(run.root, settings=VIG_RULE)
    assert 0 < selected["tokens_active"] < selected["tokens_kept"] < selected["tokens_total"]

    plain, images = plain_for(model), Shards(run.images)
    for name, weight in plain.model.named_parameters():
        weight.requires_grad_(not in_tower(name))
    records, terms = rows(run.records), []
    for mask in rows(run.mask("vig")):
        stored = records[mask["position"]]
        _, losses = plain.losses(stored["turns"], [images.image(key) for key in stored["images"]])
        terms.append(losses if mask["active"] is None else losses[torch.tensor(mask["active"])])
    expected = torch.cat(terms).mean()
    expected.backward()

    loss, gradients = first_step(run, model, **settings)
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    assert_same_gradients(gradients, {name: p.grad for name, p in plain.model.named_parameters() if p.requires_grad})
