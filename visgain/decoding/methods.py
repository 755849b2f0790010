"""How the next token is chosen: greedily, or by VCD, PAI, VAR or LACING's guidance."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import MinPLogitsWarper

from visgain.decoding.requests import Request
from visgain.decoding.sinks import Redistribution
from visgain.decoding.steering import Boost, Steering
from visgain.errors import VisgainError
from visgain.models.views import View
from visgain.models.vlm import Vlm
from visgain.settings import GenerateSettings, VcdSettings
from visgain.storage import code_fingerprint, fingerprint

NOISE_STEPS = 1000
ViewOf = Callable[..., View]  # a question's image, or with a name and a function of its pixels, a changed copy


@dataclass
class Decoder:
    """The logits are `other + weight * (own - other)`, where `other` are those of a request's contrast."""

    facts: dict[str, Any] = field(default_factory=dict)  # the settings that decide its answers
    steering: Steering | None = None
    weight: float = 1
    other_view: Callable[[View, ViewOf], View] | None = None  # without one, the contrast has no image
    cutoff: float = 0  # tokens less likely than this share of the likeliest, by their own logits, are out
    temperature: float = 0
    seed: int = 0

    @property
    def streams(self) -> int:
        return 1 if self.weight == 1 else 2

    def add_contrasts(self, vlm: Vlm, requests: list[Request], view_of: ViewOf) -> None:
        """To the requests about one image."""
        if self.streams == 1:
            return
        views = [self.other_view(view, view_of) for view in requests[0].views] if self.other_view else []
        for request in requests:
            prompt = request.prompt if views else request.prompt[request.prompt != vlm.chat.image_token_id]
            request.contrast = replace(request, prompt=prompt, views=views)  # it shares the list `written`

    def choose(self, logits: Tensor, requests: list[Request]) -> list[int]:
        """`logits` has a row for each stream."""
        if not logits.amax(-1).isfinite().all():
            raise VisgainError("the model's logits are not finite: its weights are damaged, or training diverged")
        own = scores = logits[:: self.streams].float()
        if self.streams == 2:
            scores = own + (self.weight - 1) * (own - logits[1::2])
        if self.cutoff:
            scores = scores.masked_fill(MinPLogitsWarper(self.cutoff)(None, own).isinf(), -torch.inf)
        if not self.temperature:
            return scores.argmax(-1).tolist()
        # Each draw has a seed of its own, so that no answer depends on what else is in the batch.
        draws = [[1 - random_for(self.seed, request.key, len(request.written)).random()] for request in requests]
        totals = (scores / self.temperature).softmax(-1).cumsum(-1)
        return torch.searchsorted(totals, totals.new_tensor(draws) * totals[:, -1:])[:, 0].tolist()


def random_for(*parts: object) -> np.random.Generator:
    return np.random.default_rng(int(fingerprint(*parts), 16))


def make_decoder(vlm: Vlm, settings: GenerateSettings) -> Decoder:
    plain = Steering(vlm) if vlm.dual_attention else None
    if settings.decoding == "greedy":
        return Decoder(steering=plain)
    vlm.need_fast_path(f"decoding by {settings.decoding}")
    own = getattr(settings, settings.decoding)
    facts = own.model_dump(mode="json")
    if settings.decoding == "vcd":
        return Decoder(facts, plain, 1 + own.alpha, partial(noisy_view, own), own.beta, own.temperature, own.seed)
    if settings.decoding == "pai":
        return Decoder(facts, Boost(vlm, own), own.gamma, cutoff=own.beta)
    if settings.decoding == "var":
        steering = Redistribution(vlm, own)
        return Decoder(facts | {"dimensions": steering.dimensions, "threshold": steering.threshold}, steering)
    if vlm.soft_image is None:
        raise VisgainError(
            f"decoding by lacing needs a soft image, and {vlm.name} has none: train an arm with `lacing`"
        )
    return Decoder(facts, plain, own.guidance, lambda view, _: view.softened())


def noisy_view(settings: VcdSettings, view: View, view_of: ViewOf) -> View:
    signal, noise = noise_weights(settings.noise_step)

    def with_noise(pixels: Tensor, key: str) -> Tensor:
        draws = random_for(settings.seed, key).standard_normal(pixels.shape, np.float32)
        return signal * pixels + noise * torch.from_numpy(draws)

    return view_of(fingerprint(settings.noise_step, settings.seed, code_fingerprint("decoding/methods.py")), with_noise)


def noise_weights(step: int) -> tuple[float, float]:
    """Of the pixels and of the noise, after that step of VCD's diffusion schedule."""
    rates = 1e-5 + (5e-3 - 1e-5) / (1 + np.exp(-np.linspace(-6, 6, NOISE_STEPS)))
    kept = float(np.prod(1 - rates[: step + 1]))
    return kept**0.5, (1 - kept) ** 0.5
