"""Compile whole layers with a dynamic token dimension, so that one graph serves every layer and every batch."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.sym_node import DynamicInt
from torch.utils._pytree import tree_leaves
from transformers.modeling_layers import GradientCheckpointingLayer

from visgain.models.decoder import Attend, RotaryEmbeddings
from visgain.models.flash_attention import FlashAttention
from visgain.models.vlm import Vlm

active_attention: ContextVar[Callable[..., Tensor]] = ContextVar("active_attention")


@torch.library.custom_op("visgain::opaque_attention", mutates_args=())
def opaque_attention(query: Tensor, key: Tensor, value: Tensor, scaling: float, window: int | None) -> Tensor:
    """Call `active_attention` from a compiled layer, which then depends on neither its buckets nor its KV cache."""
    return active_attention.get()(query, key, value, scaling=scaling, sliding_window=window).contiguous()


opaque_attention.register_fake(lambda query, *_: query.new_empty(query.shape))


def attend_opaquely(module: nn.Module, *states: Tensor, scaling: float, **options: Any) -> Tensor:
    return opaque_attention(*states, scaling, options.get("sliding_window"))


@cache
def compile_function(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return torch.compile(function)


def mark_dynamic(tensors: Any, dimension: int) -> None:
    for tensor in tree_leaves(tensors):
        if isinstance(tensor, Tensor):
            torch._dynamo.maybe_mark_dynamic(tensor, dimension)


def forward_decoder_layer(layer: Any, hidden_states: Tensor, rotary: RotaryEmbeddings, attend: Attend) -> Tensor:
    return type(layer).forward(layer, hidden_states, position_embeddings=rotary, attend=attend)


def forward_vision_layer(layer: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return type(layer).forward(layer, hidden_states, *args, **kwargs)


def run_compiled_decoder_layer(
    function: Callable[..., Tensor],
    layer: Any,
    hidden_states: Tensor,
    position_embeddings: RotaryEmbeddings,
    attend: Attend,
    **indices: Tensor,
) -> Tensor:
    """`function` stays eager for a single token, which would recompile, and for gradients of masked attention."""
    is_flash = isinstance(attend, FlashAttention)
    min_length = min([hidden_states.shape[1], *map(len, indices.values())])
    if min_length == 1 or (torch.is_grad_enabled() and not is_flash):
        return function(layer, hidden_states, position_embeddings, attend, **indices)
    mark_dynamic((hidden_states, position_embeddings), 1)
    mark_dynamic((indices, vars(attend) if is_flash else None), 0)
    token = active_attention.set(partial(attend, layer.self_attn))
    try:
        traced_attention = attend if is_flash else attend_opaquely
        return compile_function(function)(layer, hidden_states, position_embeddings, traced_attention, **indices)
    finally:
        active_attention.reset(token)


def run_compiled_vision_layer(layer: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if len(hidden_states) == 1:
        return forward_vision_layer(layer, hidden_states, *args, **kwargs)
    if "max_seqlen" in kwargs:
        kwargs["max_seqlen"] = DynamicInt(kwargs["max_seqlen"])
    hidden_states = hidden_states.contiguous()  # patch embeddings are transposed
    mark_dynamic((hidden_states, args, kwargs), 0)
    return compile_function(forward_vision_layer)(layer, hidden_states, *args, **kwargs)


def list_vision_layers(vlm: Vlm) -> list[nn.Module]:
    """Return those to compile. Without flash attention, Qwen's loop over the images, and would recompile."""
    assert vlm.family
    if not (vlm.family.tiled or vlm.has_flash_attention):
        return []
    return [module for module in vlm.tower.modules() if isinstance(module, GradientCheckpointingLayer)]


def remove_capturing_hooks(layer: nn.Module) -> None:
    """LLaVA's own forward pass leaves hooks that collect attention weights, which torch 2.11 can't trace."""
    for module in layer.children():
        for hook_id, hook in list(module._forward_hooks.items()):
            if hook.__module__ == "transformers.utils.output_capturing":
                del module._forward_hooks[hook_id]


def enable_compilation(vlm: Vlm) -> None:
    """Only `forward` is replaced, so hooks, gradient checkpointing and FSDP stay outside the graphs."""
    torch._dynamo.config.optimize_ddp = False  # it splits graphs to overlap an all-reduce that runs after them here
    for layer in vlm.language_model.layers:
        layer.forward = partial(run_compiled_decoder_layer, forward_decoder_layer, layer)
    for layer in list_vision_layers(vlm):
        remove_capturing_hooks(layer)
        layer.forward = partial(run_compiled_vision_layer, layer)
    vlm.is_compiled = True


def disable_compilation(vlm: Vlm) -> None:
    for layer in (*vlm.language_model.layers, *list_vision_layers(vlm)):
        vars(layer).pop("forward", None)
    vlm.is_compiled = False
