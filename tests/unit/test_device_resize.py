"""SmolVLM's preprocessing as a GPU does it, against the real processor."""

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import Idefics3ImageProcessorPil

from tests.parity import assert_matches_plain, plain_for
from tests.samples import picture
from visgain.models.device_resize import DeviceResizer
from visgain.models.preprocessor import load_preprocessor
from visgain.settings import ModelSettings

CPU = torch.device("cpu")
SIZES = [(640, 480), (333, 500), (640, 480), (128, 128), (128, 77), (50, 31), (1500, 9), (1, 700), (3, 3), (1, 1)]


def test_device_resize_matches_pillow(idefics3, monkeypatch):
    monkeypatch.setattr("visgain.models.device_resize.MAX_BATCH_PIXELS", 700_000)
    tile = {"longest_edge": 128}
    options = {"size": tile, "max_image_size": tile, "do_image_splitting": False, "image_std": [0.2, 0.5, 0.7]}
    resizer = DeviceResizer.from_preprocessor(
        load_preprocessor(ModelSettings(name=str(idefics3), image_options=options)), CPU
    )
    rng = np.random.default_rng(0)
    arrays = [rng.integers(0, 256, (height, width, 3), np.uint8) for width, height in [*SIZES, SIZES[0]]]
    tiles = resizer.process_images([torch.from_numpy(array)[None] for array in arrays], torch.float32)
    processor = Idefics3ImageProcessorPil(**options)
    for array, tile in zip(arrays, tiles, strict=True):
        expected = processor(Image.fromarray(array), input_data_format="channels_last", return_tensors="pt")
        level_differences = ((tile - expected.pixel_values[0]) / resizer.scale).abs().round()
        assert level_differences.max() <= 1
        assert level_differences.mean() < 0.002


@pytest.mark.parametrize("change", [{"do_image_splitting": True}, {"resample": 2}, {"size": {"longest_edge": 64}}])
def test_other_image_options_stay_with_the_processor(idefics3, change):
    options = {"size": {"longest_edge": 32}, "do_image_splitting": False}
    usual, changed = (
        DeviceResizer.from_preprocessor(load_preprocessor(ModelSettings(name=str(idefics3), image_options=own)), CPU)
        for own in (options, options | change)
    )
    assert (usual is None, changed is None) == (False, True)


@pytest.mark.parametrize("reference", ["blur", "grey"])
def test_scoring_mixes_device_and_host_resizing(score, images, idefics3, monkeypatch, reference):
    picture(1, (70, 30)).save(images / "b.png")  # Pillow would resize the tall one vertically first
    image_counts, process_images = [], DeviceResizer.process_images

    def count_images(self, images, dtype):
        image_counts.append(len(images))
        return process_images(self, images, dtype)

    monkeypatch.setattr("visgain.models.loading.DEVICE_RESIZE_TARGETS", {("cpu", torch.float32)})
    monkeypatch.setattr("visgain.models.views.MAX_PIXELS", 2500)  # one of the three images is larger
    monkeypatch.setattr(DeviceResizer, "process_images", count_images)
    assert_matches_plain(score(reference=reference), plain_for(idefics3), reference)
    assert sum(image_counts) == {"blur": 4, "grey": 2}[reference]
