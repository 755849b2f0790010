"""A model sees its images as it was trained on them."""

import json
import shutil

import numpy as np
import pytest
import transformers
from PIL import Image

import visgain
from tests.benchmark_files import pope_file
from tests.samples import picture, write_json
from visgain.models.preprocessor import load_preprocessor
from visgain.settings import ModelSettings

CPU = {"model.device": "cpu"}


def compute_pixels(model, image, **settings):
    preprocessor = load_preprocessor(ModelSettings(name=str(model), **settings))
    return preprocessor.process(preprocessor.processor.image_token, [image], False)["pixel_values"].numpy()


@pytest.mark.parametrize(
    ("directory_name", "text_model", "options", "is_padded"),
    [
        ("llava-1.5-7b-hf", "", None, True),
        ("copy", "lmsys/vicuna-13b-v1.5", {}, True),
        ("llava-1.5-7b-hf", "", {"do_pad": False}, False),
        ("other", "", None, False),
        ("other", "", {"do_pad": True}, True),
    ],
)
def test_llava_1_5_is_padded(llava, tmp_path, directory_name, text_model, options, is_padded):
    model = shutil.copytree(llava, tmp_path / directory_name)
    config, processor = (json.loads((model / name).read_text()) for name in ("config.json", "processor_config.json"))
    config["text_config"]["_name_or_path"] = text_model
    processor["image_processor"]["image_processor_type"] = "CLIPImageProcessor"
    write_json(model / "config.json", config)
    write_json(model / "processor_config.json", processor)
    image = picture(0, (90, 30))
    square = Image.new("RGB", (90, 90), tuple(int(255 * mean) for mean in processor["image_processor"]["image_mean"]))
    square.paste(image, (0, 30))
    cropping = transformers.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32)
    expected = cropping(square if is_padded else image, return_tensors="np").pixel_values
    np.testing.assert_allclose(compute_pixels(model, image, image_options=options), expected, atol=1e-6)


def test_a_long_strip_is_reduced_before_it_is_padded(llava, monkeypatch):
    monkeypatch.setattr("visgain.models.preprocessor.MAX_PADDED_SIZE", (100, 100))
    strip, options = picture(0, (4000, 400)), {"do_pad": True}
    expected = compute_pixels(llava, strip.resize((100, 10)), image_options=options)
    np.testing.assert_array_equal(compute_pixels(llava, strip, image_options=options), expected)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("idefics3", None),
        ("internvl", {"crop_to_patches": False}),
        ("gemma3", {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 16}),
    ],
)
def test_eval_uses_the_options_that_a_model_was_published_or_trained_with(score, tiny_model, tmp_path, family, options):
    base_model, data = tiny_model(family), pope_file(tmp_path, 2)
    run = score(model=base_model, settings={"model.image_options": options})
    trained_model = visgain.train(run.root, settings=CPU)["path"]
    image = picture(0, (90, 40))
    expected = compute_pixels(base_model, image, image_options=options)
    assert expected.shape != compute_pixels(base_model, image, image_options={}).shape
    for model, is_trained in ((base_model, False), (trained_model, True)):
        result = visgain.eval(model, "pope", data, out=tmp_path / "out", max_new_tokens=1, settings=CPU)
        assert bool(result["decoding"]["image_options"]) == is_trained
    np.testing.assert_array_equal(compute_pixels(trained_model, image, image_options={}), expected)
