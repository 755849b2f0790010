"""Faster float32 kernels on a CPU. PyTorch's default, MKL, reaches half of oneDNN's rate on some AMD processors."""

import math
import platform
import timeit
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.activations import GELUTanh

ONEDNN_ATTENTION = "visgain_onednn"
CLIP_LIKE = ("clip", "siglip", "idefics3", "smolvlm")  # towers that are built alike
QUERY_BLOCK = 512  # so that a block's scores stay in the cores' own caches


def has_onednn() -> bool:
    x86 = platform.machine().lower() in ("x86_64", "amd64")
    return x86 and torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled)


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None, gelu: bool = False) -> Tensor:
    after, algorithm = ("gelu", "tanh") if gelu else ("none", "")
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, after, [], algorithm)


class LinearWithGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        return linear(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        rows = gradients[0].flatten(0, -2)
        for_inputs, for_weight, for_bias = ctx.needs_input_grad
        return (
            linear(rows, weight.T).view(inputs.shape) if for_inputs else None,
            linear(rows.T, inputs.flatten(0, -2).T) if for_weight else None,
            rows.sum(0) if for_bias else None,
        )


class OneDnnLinear(nn.Linear):
    def forward(self, inputs: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            return LinearWithGradient.apply(inputs, self.weight, self.bias)
        return linear(inputs, self.weight, self.bias)


class OneDnnLinearGelu(nn.Linear):
    """Only in the frozen tower, so it needs no gradient."""

    def forward(self, inputs: Tensor) -> Tensor:
        return linear(inputs, self.weight, self.bias, gelu=True)


def onednn_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: None, scaling: float, **kwargs: Any
) -> tuple[Tensor, None]:
    """Unmasked attention for the tower, a head at a time."""
    tiles, heads, length, width = query.shape
    query, key, value = (query * scaling).contiguous(), key.contiguous(), value.contiguous()
    output = query.new_empty(tiles, length, heads, width)
    for tile in range(tiles):
        for head in range(heads):
            for start in range(0, length, QUERY_BLOCK):
                scores = linear(query[tile, head, start : start + QUERY_BLOCK], key[tile, head])
                weights = torch.softmax(scores, -1, out=scores)
                output[tile, start : start + QUERY_BLOCK, head] = linear(weights, value[tile, head].T)
    return output, None


AttentionInterface.register(ONEDNN_ATTENTION, onednn_attention)


class SigmoidGelu(nn.Module):
    """The same function as GELU's tanh form, through the faster sigmoid. It has no gradient: for the frozen tower."""

    def forward(self, inputs: Tensor) -> Tensor:
        slope = math.sqrt(8 / math.pi)
        gate = torch.addcmul(inputs.new_full((), slope), inputs, inputs, value=0.044715 * slope).mul_(inputs).sigmoid_()
        return gate.mul_(inputs)


def is_faster(ours: Callable[[], object], usual: Callable[[], object]) -> bool:
    """Clearly so, and timed in turns, so that a busy moment slows both."""
    times = [[timeit.timeit(work, number=1) for work in (ours, usual)] for _ in range(5)]
    best, best_usual = map(min, zip(*times, strict=True))
    return best < 0.9 * best_usual


@cache
def onednn_linear_wins() -> bool:
    inputs, weight = torch.ones(1024, 768), torch.ones(1536, 768)
    return is_faster(lambda: linear(inputs, weight), lambda: nn.functional.linear(inputs, weight))


def onednn_attention_wins(config: Any) -> bool:
    """PyTorch's fused attention also calls MKL, and is the faster of the two where MKL does well."""
    heads = config.num_attention_heads
    sample = torch.ones(1, heads, (config.image_size // config.patch_size) ** 2, config.hidden_size // heads)
    return is_faster(
        lambda: onednn_attention(nn.Identity(), sample, sample, sample, None, 1.0),
        lambda: nn.functional.scaled_dot_product_attention(sample, sample, sample),
    )


def tune_for_cpu(model: nn.Module, tower: Any) -> None:
    """Only classes change, so the weights and their names are saved as they were loaded."""
    onednn = has_onednn() and onednn_linear_wins()
    for module in model.modules():
        if onednn and type(module) is nn.Linear:
            module.__class__ = OneDnnLinear
    if not tower.config.model_type.startswith(CLIP_LIKE):
        return
    for module in list(tower.modules()):
        if isinstance(getattr(module, "activation_fn", None), GELUTanh):
            if onednn:
                module.fc1.__class__ = OneDnnLinearGelu
            module.activation_fn = nn.Identity() if onednn else SigmoidGelu()
    # Patch embeddings come transposed, and every residual after them would keep that layout and be copied out of it.
    tower.embeddings.register_forward_hook(lambda module, inputs, output: output.contiguous())
    if onednn and onednn_attention_wins(tower.config):
        tower.set_attn_implementation(ONEDNN_ATTENTION)
