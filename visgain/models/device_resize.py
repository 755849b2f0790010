"""SmolVLM's single-tile preprocessing on the GPU. On the host, its Lanczos resizes take longer than the model does."""

import math
from dataclasses import dataclass
from functools import lru_cache
from itertools import batched
from typing import Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import embedding_bag

from visgain.models.preprocessor import Preprocessor
from visgain.models.transfer import concat_on_device, copy_to_device

MAX_PIXELS = 2_100_000  # a larger image is resized on the host, so that the batches in flight stay small
MAX_BATCH_PIXELS = 16_000_000  # of the images of one size that are resized at once
LANCZOS_RADIUS = 3


@dataclass
class DeviceResizer:
    """Gives the processor's pixels but for rounding, in which its Pillow and torchvision backends also differ."""

    token_ids: np.ndarray  # what any image's marker expands to
    tile_size: int
    scale: Tensor  # [3, 1, 1]
    shift: Tensor

    @classmethod
    def from_preprocessor(cls, model: Preprocessor, device: torch.device) -> Self | None:
        """Return None for any other model, or for other image options."""
        processor = model.processor.image_processor
        if model.config.model_type not in ("idefics3", "smolvlm"):
            return None
        tile_size = processor.max_image_size["longest_edge"]
        if (
            processor.do_image_splitting
            or not (processor.do_resize and processor.do_rescale and processor.do_normalize)
            or processor.size.get("longest_edge") != tile_size
            or processor.resample != Image.Resampling.LANCZOS
        ):
            return None
        inputs = model.process(model.processor.image_token, [Image.new("RGB", (8, 8))], add_special_tokens=False)
        mean, std = (torch.tensor(values).view(-1, 1, 1) for values in (processor.image_mean, processor.image_std))
        return cls(
            token_ids=inputs["input_ids"][0].numpy(),
            tile_size=tile_size,
            scale=copy_to_device(processor.rescale_factor / std, device),
            shift=copy_to_device(-mean / std, device),
        )

    def process_images(self, images: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
        """From uint8 [1, height, width, 3] to normalized tiles [1, 3, tile_size, tile_size] on the device."""
        indices_by_shape: dict[torch.Size, list[int]] = {}
        for index, image in enumerate(images):
            indices_by_shape.setdefault(image.shape, []).append(index)
        tiles: dict[int, Tensor] = {}
        for (_, height, width, _), indices in indices_by_shape.items():
            for batch in batched(indices, MAX_BATCH_PIXELS // max(height * width, self.tile_size**2)):
                pixels = concat_on_device([images[index] for index in batch], self.scale.device).permute(0, 3, 1, 2)
                for target_height, target_width in (self.fit_longest_edge(height, width), [self.tile_size] * 2):
                    pixels = resize_axis(resize_axis(pixels, 3, target_width), 2, target_height)
                normalized = torch.addcmul(self.shift, pixels, self.scale)
                tiles.update(zip(batch, normalized.to(dtype).contiguous().split(1), strict=True))
        return [tiles[index] for index in range(len(images))]

    def fit_longest_edge(self, height: int, width: int) -> tuple[int, int]:
        """Return the processor's intermediate height and width. The shorter side is rounded up to even."""
        aspect_ratio = width / height
        shorter = int(self.tile_size / aspect_ratio if width >= height else self.tile_size * aspect_ratio)
        shorter = max(1, shorter + shorter % 2)
        return (shorter, self.tile_size) if width >= height else (self.tile_size, shorter)


def resize_axis(pixels: Tensor, axis: int, length: int) -> Tensor:
    """Resample as Pillow does, which rounds to 8 bits after each axis."""
    if pixels.shape[axis] == length:
        return pixels
    indices, offsets, weights = build_lanczos_filter(pixels.shape[axis], length, pixels.device)
    lines = pixels.movedim(axis, 0).to(torch.float32, memory_format=torch.contiguous_format)
    # Each output line is a weighted sum of input lines, which is one kernel as an embedding bag.
    resized = embedding_bag(indices, lines.flatten(1), offsets, mode="sum", per_sample_weights=weights)
    return resized.round_().clamp_(0, 255).unflatten(1, lines.shape[1:]).movedim(0, axis)


@lru_cache(4096)
def build_lanczos_filter(source_length: int, target_length: int, device: torch.device) -> list[Tensor]:
    """Return the source indices of all output pixels, the offset of each output pixel in them, and their weights."""
    step = source_length / target_length
    stretch = max(step, 1)  # widens the filter when shrinking, against aliasing
    tap_count = 2 * math.ceil(LANCZOS_RADIUS * stretch) + 1
    centers = (np.arange(target_length)[:, None] + 0.5) * step
    indices = centers.astype(np.int64) + np.arange(tap_count) - tap_count // 2
    distances = (indices + 0.5 - centers) / stretch
    is_used = (np.abs(distances) < LANCZOS_RADIUS) & (indices >= 0) & (indices < source_length)
    weights = np.sinc(distances) * np.sinc(distances / LANCZOS_RADIUS) * is_used
    weights /= weights.sum(1, keepdims=True)
    offsets = np.cumsum([0, *is_used.sum(1)[:-1]])
    return [copy_to_device(array, device) for array in (indices[is_used], offsets, weights[is_used].astype(np.float32))]
