"""Attention with its weights written out, for the methods that change them or look at them."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from visgain.errors import VisgainError
from visgain.models.vlm import Vlm
from visgain.settings import Layers, PaiSettings


class Steering:
    """By itself it changes nothing. Scores and weights have keys on their last axis, as have `image` and `sinks`."""

    def __init__(self, vlm: Vlm, layers: Layers | None = None) -> None:
        self.vlm, count = vlm, len(vlm.language_model.layers)
        self.layers = range(count)[slice(*layers)] if layers else range(0)
        if layers and not self.layers:
            raise VisgainError(f"{vlm.name} has {count} layers, so the range {list(layers)} holds none: name another")
        self.sinks: Tensor | None = None  # among the tokens that enter the current layer, for a method that looks

    @contextmanager
    def reading_prompts(self) -> Iterator[None]:
        yield

    def first_query(self, is_image: np.ndarray) -> int:
        """The place in a prompt from which on it acts."""
        return len(is_image) - 1

    def weigh(self, layer: int, scores: Tensor, image: Tensor, sinks: Tensor) -> Tensor:
        return self.softmax(scores, image)

    def softmax(self, scores: Tensor, image: Tensor) -> Tensor:
        if not self.vlm.dual_attention:
            return scores.softmax(-1)
        on_image, on_text = (scores.masked_fill(other, -torch.inf).softmax(-1) for other in (~image, image))
        return on_image.where(image.any(-1, keepdim=True), 0) + on_text

    def attend(self, layer: int, query: Tensor, held: Tensor, marks: Tensor, visible: Tensor, scaling: float) -> Tensor:
        """`query` is laid out as sequence, token, head, width, and `visible` as sequence, token, key.

        `held` has keys and values as slots hold them, and `marks` likewise which are an image's and which are sinks.
        """
        keys, values = held
        image, sinks = marks[:, :, None, :, None, :, 0]
        scores = torch.einsum("sqhgw,shkw->sqhgk", query.unflatten(2, (keys.shape[1], -1)), keys).float() * scaling
        scores = scores.masked_fill(~(visible[:, :, None, None] | (image & self.vlm.dual_attention)), -torch.inf)
        weights = self.weigh(layer, scores, image, sinks) if layer in self.layers else self.softmax(scores, image)
        return torch.einsum("sqhgk,shkw->sqhgw", weights.to(values.dtype), values).flatten(2, 3)


class Boost(Steering):
    """PAI's: the newest token's scores for the image are raised by a share of their size."""

    def __init__(self, vlm: Vlm, settings: PaiSettings) -> None:
        super().__init__(vlm, settings.layers)
        self.alpha = settings.alpha

    def weigh(self, layer: int, scores: Tensor, image: Tensor, sinks: Tensor) -> Tensor:
        return self.softmax(scores + self.alpha * scores.abs().where(image & scores.isfinite(), 0), image)
