"""An image as one model takes it: prepared on any thread, then encoded by the vision tower."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from visgain.data.blur import grey_image
from visgain.data.records import Turn, count_images
from visgain.errors import BadRecord
from visgain.loops import batch_by_size
from visgain.models.chat import Tokens
from visgain.models.device_resize import MAX_PIXELS
from visgain.models.preprocessor import Preprocessor
from visgain.models.transfer import concat_on_device
from visgain.models.vlm import Vlm

# On a CPU one tile fills the cores, and more only spill out of their caches.
TILES_AT_ONCE = {"cpu": 1, "cuda": 32}
PATCHES_AT_ONCE = {"cpu": 1, "cuda": 32768}  # of images that are not tiled. An image is never split


@dataclass(eq=False)
class View:
    token_ids: np.ndarray  # what the image's marker expands to
    layout: Tensor  # see `Family`
    pixels: Tensor | None = None  # dropped once the features exist
    raw_pixels: Tensor | None = None  # uint8 [1, height, width, 3] in place of `pixels`, for `Vlm.resizer`
    features: Tensor | None = None  # from the tower, before the projector, which training changes
    image: Image.Image | None = None  # all that the plain path has: its processor sees each record whole
    key: str | None = None  # set while the features have yet to be saved
    is_soft: bool = False  # the model's soft image stands in for it

    def softened(self) -> View:
        return View(self.token_ids, self.layout, is_soft=True)

    def cast_pixels(self, dtype: torch.dtype) -> View:
        """Return a copy of the view."""
        return replace(self, pixels=None if self.pixels is None else self.pixels.to(dtype))


def prepare_view(model: Preprocessor, image: Image.Image) -> View:
    if model.family is None:
        return View(np.empty(0), torch.empty(0), image=image)
    inputs = model.process(model.processor.image_token, [image], add_special_tokens=False)
    pixels = inputs["pixel_values"]
    layout = inputs[model.family.layout] if model.family.layout else torch.empty(0)
    return View(inputs["input_ids"][0].numpy(), layout, pixels.flatten(0, -4) if model.family.tiled else pixels)


def prepare_for_encoding(vlm: Vlm, image: Image.Image) -> View:
    """As `prepare_view`, in the model's dtype, or with resizing left to the device."""
    if vlm.resizer and image.width * image.height <= MAX_PIXELS:
        return View(vlm.resizer.token_ids, torch.empty(0), raw_pixels=torch.from_numpy(np.array(image))[None])
    return prepare_view(vlm, image).cast_pixels(vlm.dtype)


def views_by_size(model: Preprocessor) -> Callable[[tuple[int, int]], View]:
    """Views that give only an image's tokens. Those depend on its size alone, so no image has to be read."""

    @lru_cache(1 << 16 if model.family else 16)  # on the plain path each holds an image
    def view_of(size: tuple[int, int]) -> View:
        return replace(prepare_view(model, grey_image(size)), pixels=None)

    return view_of


@torch.no_grad()
def encode_views(vlm: Vlm, views: Iterable[View]) -> None:
    views = list(views)
    raw_images = {view: view.raw_pixels for view in views if view.raw_pixels is not None}
    if vlm.resizer and raw_images:
        tiles = vlm.resizer.process_images(list(raw_images.values()), vlm.dtype)
        for view, tile in zip(raw_images, tiles, strict=True):
            view.raw_pixels, view.pixels = None, tile
    pending = {view: view.pixels.to(vlm.dtype) for view in views if view.pixels is not None}
    if not pending:
        return
    assert vlm.family
    if vlm.tower.training:
        vlm.tower.eval()  # with neither dropout nor autocast, training gets the same features as scoring
    lengths = [len(pixels) for pixels in pending.values()]
    pixels = concat_on_device(list(pending.values()), vlm.device)
    if vlm.family.tiled:
        batch_count = math.ceil(len(pixels) / TILES_AT_ONCE[vlm.device.type])
        batches = [(tiles, None) for tiles in pixels.tensor_split(batch_count)]
    else:
        batches = split_patches(pixels, [view.layout for view in pending], PATCHES_AT_ONCE[vlm.device.type])
    with torch.autocast(vlm.device.type, enabled=False):
        encoded = torch.cat([vlm.family.encode(vlm.model.base_model, *batch) for batch in batches])
    for view, features in zip(pending, encoded.split(lengths), strict=True):
        view.pixels, view.features = None, features.clone()  # a slice would keep its whole batch alive


def split_patches(patches: Tensor, grids: list[Tensor], max_patch_count: int) -> list[tuple[Tensor, Any]]:
    """Return batches of whole images, each with its grids as [images, 3]."""
    batches = batch_by_size(grids, max_patch_count, lambda grid: int(grid.prod()))
    batch_grids = [torch.cat(batch) for batch in batches]
    return list(zip(patches.split([int(grid.prod(1).sum()) for grid in batch_grids]), batch_grids, strict=True))


def plain_inputs(model: Preprocessor, text: str, views: list[View]) -> Any:
    images = [view.image for view in views if view.image]
    return model.process(text, images, model.chat.adds_special_tokens(text))


def input_ids(model: Preprocessor, text: str, views: list[View]) -> np.ndarray:
    """Of rendered text, with its images' tokens expanded."""
    if views and model.family is None:
        return plain_inputs(model, text, views)["input_ids"][0].numpy()
    return model.chat.expand(text, [view.token_ids for view in views])


def tokenize(model: Preprocessor, turns: list[Turn], views: list[View]) -> Tokens:
    """An over-long conversation loses its last turns."""
    tokens = model.chat.tokenize(turns)
    if views:
        tokens = tokens.within(input_ids(model, tokens.text, views))
    fitting = np.searchsorted(tokens.places, model.max_length)
    if fitting == len(tokens.places):
        return tokens
    too_long = tokens.turns[fitting]
    if too_long == tokens.turns[0]:
        end = tokens.places[tokens.turns == too_long][-1] + 1
        raise BadRecord(f"too long: the first answer ends at token {end}, past the limit of {model.max_length}")
    kept = turns[: too_long - 1]
    if views and not count_images(kept):
        raise BadRecord(f"too long: no answer follows an image within the limit of {model.max_length} tokens")
    return tokenize(model, kept, views[: count_images(kept)])  # afresh: a template may frame a last answer otherwise
