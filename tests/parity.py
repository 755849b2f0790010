"""Compare a run's scores with the plain computation on the same reference pixels."""

import numpy as np
import pytest
import torch

import visgain
from tests.plain import Plain
from tests.samples import picture, read_lines, rows, write_json
from visgain.data.blur import blurred_from_png, grey_image
from visgain.data.shards import Shards
from visgain.models.chat import template_text
from visgain.models.loading import load_vlm
from visgain.settings import ModelSettings


def plain_for(model, **options):
    return Plain(model, template_text("vicuna_v1") if "llava" in model.name else None, **options)


def assert_matches_plain(run, plain, reference="blur"):
    images = Shards(run.images)
    blurred = Shards(run.blurred)

    def load_reference(key):
        size = images.size(key)
        return blurred_from_png(blurred.read(key), size) if reference == "blur" else grey_image(size)

    for scored, stored in zip(rows(run.scores), rows(run.records), strict=True):
        if not stored["images"]:
            assert (scored["vig"], scored["gains"]) == (None, [])
            continue
        real, blind = ([load(key) for key in stored["images"]] for load in (images.image, load_reference))
        with torch.no_grad():
            ids, losses = plain.losses(stored["turns"], real)
            gains = (plain.losses(stored["turns"], blind)[1] - losses).numpy()
        assert np.abs(gains).max() > 0.01  # or the comparison would pass whatever the image
        assert scored["token_ids"] == ids
        np.testing.assert_allclose(scored["gains"], gains, atol=1e-3)
        np.testing.assert_allclose(scored["losses"], losses, atol=1e-3)
        assert scored["vig"] == pytest.approx(gains.mean(), abs=1e-3)


def load_on_cpu(model, **settings):
    return load_vlm(ModelSettings(name=str(model), device="cpu", **settings))


def assert_answers_match_generate(tmp_path, model, settings=None):
    """The `images` fixture must be active."""
    asked = [(name, text) for name in "abc" for text in ("Is there a star?", "Is there a red circle in the image?")]
    data = write_json(tmp_path / "q.json", [{"image": f"{n}.png", "text": text, "label": "no"} for n, text in asked])
    settings = {"model.device": "cpu", "generate.batch_size": 4, **(settings or {})}
    visgain.eval(model, "pope", data, out=tmp_path / "out", max_new_tokens=16, settings=settings)
    plain = plain_for(model, tiling=True)
    plain.model.generation_config.eos_token_id = load_on_cpu(model).stop_token_ids
    sizes = {"a": (60, 44), "b": (30, 70), "c": (48, 48)}
    answers = read_lines(tmp_path / "out" / "pope.jsonl")
    for (name, _), row in zip(asked, answers, strict=True):
        ids = plain.answer(row["prompt"], picture("abc".index(name), sizes[name]), 16)
        assert row["text"] == plain.processor.decode(ids, skip_special_tokens=True).strip()
    assert len({row["text"] for row in answers}) > 2
