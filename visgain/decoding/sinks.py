"""VAR: attention that goes to sinks, tokens with huge values in a few dimensions, is given to the rest of the image."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from torch import Tensor

from visgain.data.records import Turn
from visgain.decoding.steering import Steering
from visgain.errors import VisgainError
from visgain.models.decoder import run_decoder
from visgain.models.forward import build_attention, pack_rows
from visgain.models.vlm import Vlm
from visgain.settings import VarSettings

PAPER_THRESHOLD, PAPER_WIDTH = 20, 4096
PROBE = Turn(role="user", text="Name three things that one may find in a kitchen.")


class Redistribution(Steering):
    def __init__(self, vlm: Vlm, settings: VarSettings) -> None:
        super().__init__(vlm, settings.layers)
        self.settings, sizes = settings, probe(vlm)
        self.dimensions = settings.dimensions or sink_dimensions(sizes)
        if not self.dimensions:
            raise VisgainError(f"no sink dimension was found in {vlm.name}: name them in generate.var.dimensions")
        if max(self.dimensions) >= (width := sizes.shape[-1]):
            raise VisgainError(f"generate.var.dimensions has {max(self.dimensions)}, and {vlm.name} is {width} wide")
        self.threshold = settings.threshold or sink_threshold(sizes[..., self.dimensions].amax(-1))

    @contextmanager
    def reading_prompts(self) -> Iterator[None]:
        def find_sinks(sizes: Tensor) -> None:
            self.sinks = sizes[:, self.dimensions].amax(-1) > self.threshold

        with watching_layers(self.vlm, find_sinks):
            yield

    def first_query(self, is_image: np.ndarray) -> int:
        return int(np.flatnonzero(is_image)[-1]) + 1 if is_image.any() else len(is_image)

    def weigh(self, layer: int, scores: Tensor, image: Tensor, sinks: Tensor) -> Tensor:
        weights, settings, useful = self.softmax(scores, image), self.settings, image & ~sinks
        on_image, on_useful, on_sinks = ((weights * keys).sum(-1, keepdim=True) for keys in (image, useful, sinks))
        is_chosen = (on_image >= settings.image_share) & (on_useful >= settings.useful_share * on_image)
        moved = weights * (1 + settings.moved * (useful * on_sinks / on_useful - sinks.float()))
        return moved.where(is_chosen & (on_useful > 0), weights)


@contextmanager
def watching_layers(vlm: Vlm, look: Callable[[Tensor], None]) -> Iterator[None]:
    """`look` gets the size of each value that enters a layer, normalised for each token."""

    def before(layer: torch.nn.Module, inputs: tuple[Tensor, ...]) -> None:
        states = inputs[0][0].float()
        look(torch.nn.functional.rms_norm(states, states.shape[-1:], eps=1e-6).abs())

    with ExitStack() as hooks:
        for layer in vlm.language_model.layers:
            hooks.enter_context(layer.register_forward_pre_hook(before))
        yield


@torch.inference_mode()
def probe(vlm: Vlm) -> Tensor:
    """By layer, token and dimension, the sizes in the middle half of the layers. The first token is the surest sink."""
    sizes: list[Tensor] = []
    packing, inputs = pack_rows(vlm, [(vlm.chat.expand(vlm.chat.prompt([PROBE]), []), [])])
    with watching_layers(vlm, sizes.append):
        run_decoder(vlm, inputs, build_attention(vlm, packing, packing.segments))
    return torch.stack(sizes[len(sizes) // 4 : len(sizes) - len(sizes) // 4])


def sink_dimensions(sizes: Tensor) -> list[int]:
    """Those that hold as much of the first token's norm as the paper's threshold asks for at its width."""
    least = PAPER_THRESHOLD * math.sqrt(sizes.shape[-1] / PAPER_WIDTH)
    return (sizes[:, 0].median(0).values > least).nonzero()[:, 0].tolist()


def sink_threshold(sizes: Tensor) -> float:
    """In a narrow model 20 may be out of reach, while ordinary tokens are large in the same dimensions."""
    halfway = (sizes[:, 0].median() + sizes[:, 1:].median()) / 2
    return min(PAPER_THRESHOLD, round(float(halfway), 1))
