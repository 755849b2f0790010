"""The language model's layers on a packed row. Scoring, training and generation each pass in their own attention."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from visgain.models.transfer import copy_to_device
from visgain.models.vlm import Vlm

# From an attention module and its queries, keys and values to its output. Each is [tokens, heads, head_dim].
Attend = Callable[..., Tensor]
RotaryEmbeddings = tuple[Tensor, Tensor]  # cosines and sines, each [1, tokens, head_dim]

PACKED_ATTENTION = "visgain_packed"


@dataclass
class DecoderInputs:
    hidden_states: Tensor  # [1, tokens, hidden_size]
    rotary_embeddings: dict[str | None, RotaryEmbeddings]  # by layer type, or under None for all layers
    image_indices: Tensor | None = None
    deepstack_embeddings: list[Tensor] = field(default_factory=list)  # added at `image_indices` after the first layers


def dispatch_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    attend: Attend | None = None,
    key_values: list[Tensor] | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if attend is None:  # an ordinary call, such as `generate`
        return sdpa_attention_forward(module, query, key, value, mask, **options)
    query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
    return attend(module, query, *(key_values or (key, value)), **options)[None], None


AttentionInterface.register(PACKED_ATTENTION, dispatch_attention)
AttentionMaskInterface.register(PACKED_ATTENTION, sdpa_mask)


def build_decoder_inputs(vlm: Vlm, embeddings: Tensor, positions: np.ndarray) -> DecoderInputs:
    """`embeddings` is [tokens, hidden_size], and `positions` is [tokens], or [3, tokens] for multimodal rotary."""
    assert vlm.family
    hidden_states = embeddings[None]
    rotary = vlm.language_model.rotary_emb
    position_ids = copy_to_device(positions, vlm.device).unsqueeze(-2)
    if vlm.family.positions:
        position_ids = position_ids.expand(3, 1, -1)
    if isinstance(rotary.rope_type, dict):
        by_type = {
            name: rotary(hidden_states, position_ids, name) for name in set(vlm.language_model.config.layer_types)
        }
        return DecoderInputs(hidden_states, by_type)
    return DecoderInputs(hidden_states, {None: rotary(hidden_states, position_ids)})


def run_decoder(
    vlm: Vlm, inputs: DecoderInputs, attend: Attend, forward_last_layer: Callable[..., Tensor] | None = None
) -> Tensor:
    """Return the last hidden states [tokens, hidden_size], of the row or of the tokens `forward_last_layer` selects."""
    language_model = vlm.language_model
    hidden_states = inputs.hidden_states
    layers = language_model.layers
    for index, layer in enumerate(layers):
        layer_type = None if None in inputs.rotary_embeddings else language_model.config.layer_types[index]
        rotary = inputs.rotary_embeddings[layer_type]
        if forward_last_layer and index == len(layers) - 1:
            hidden_states = forward_last_layer(layer, hidden_states, rotary)
        elif vlm.gradient_checkpointing:
            hidden_states = checkpoint(
                layer, hidden_states, position_embeddings=rotary, attend=attend, use_reentrant=False
            )
        else:
            hidden_states = layer(hidden_states, position_embeddings=rotary, attend=attend)
        if inputs.image_indices is not None and index < len(inputs.deepstack_embeddings):
            hidden_states = hidden_states.index_add(1, inputs.image_indices, inputs.deepstack_embeddings[index][None])
    return language_model.norm(hidden_states[0])


def forward_selected_tokens(
    layer: Any, hidden_states: Tensor, rotary: RotaryEmbeddings, attend: Attend, indices: Tensor
) -> Tensor:
    """Compute keys and values for the whole row, and the rest of `layer` only at `indices`."""
    key_values: list[Tensor] = []

    def capture_key_values(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, **_: Any) -> Tensor:
        key_values.extend((key, value))
        return query

    # Compilation removes the query and output projections of this call, since their result is unused.
    normalized = layer.input_layernorm(hidden_states)
    layer.self_attn(normalized, position_embeddings=rotary, attention_mask=None, attend=capture_key_values)
    selected_states, cos, sin = (tensor.index_select(1, indices) for tensor in (hidden_states, *rotary))
    return type(layer).forward(
        layer, selected_states, position_embeddings=(cos, sin), attend=attend, key_values=key_values
    )
