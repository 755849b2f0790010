"""Variable-length flash attention, which needs no padding and no plan for each shape."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.fx.experimental.sym_node import DynamicInt

from visgain.models.packing import Segment
from visgain.models.transfer import copy_to_device

MAX_HEAD_DIM = 256


def supports_flash_attention(device: torch.device, dtype: torch.dtype, head_dim: int) -> bool:
    return (
        device.type == "cuda"
        and dtype == torch.bfloat16
        and torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(device) >= (8, 0)
        and head_dim % 8 == 0
        and head_dim <= MAX_HEAD_DIM
    )


def compute_flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    offsets: tuple[Tensor, Tensor],
    max_lengths: tuple[int, int],
    *,
    scaling: float,
    is_causal: bool = False,
    window: int | None = None,
    dropout: float = 0.0,
    key_lengths: Tensor | None = None,
) -> Tensor:
    """Return [query_count, heads, head_dim], given `key` and `value` as [key_count, kv_heads, head_dim].

    `offsets` has the int32 boundaries of the segments in `query` and in `key`, and `max_lengths` an upper bound for the
    lengths of each. `key_lengths` ends each segment's keys early. A causal mask aligns the last query and the last key.
    """
    # torch.nn.attention.varlen has neither grouped queries nor `key_lengths` in torch 2.11.
    return torch.ops.aten._flash_attention_forward(
        query,
        key,
        value,
        *offsets,
        *max_lengths,
        dropout,
        is_causal,
        False,
        scale=scaling,
        window_size_left=window - 1 if window else None,
        window_size_right=0 if window else None,
        seqused_k=key_lengths,
    )[0]


@dataclass(eq=False)
class FlashAttention:
    """Causal attention whose queries are the packed row itself. Only keys and values are gathered."""

    key_indices: Tensor
    offsets: tuple[Tensor, Tensor]
    max_lengths: tuple[int, int]

    @classmethod
    def from_segments(cls, segments: list[Segment], device: torch.device) -> Self:
        query_counts = [segment.query_count for segment in segments]
        key_counts = [len(segment.path) for segment in segments]
        query_offsets, key_offsets = (
            copy_to_device(np.cumsum([0, *counts], dtype=np.int32), device) for counts in (query_counts, key_counts)
        )
        return cls(
            key_indices=copy_to_device(np.concatenate([segment.path for segment in segments]), device),
            offsets=(query_offsets, key_offsets),
            max_lengths=(DynamicInt(max(query_counts)), DynamicInt(max(key_counts))),
        )

    def __call__(
        self,
        module: torch.nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *,
        scaling: float,
        sliding_window: int | None = None,
        dropout: float = 0.0,
        **_: Any,
    ) -> Tensor:
        return compute_flash_attention(
            query.to(value.dtype),  # under autocast, rotary embeddings leave queries and keys in float32
            key.to(value.dtype).index_select(0, self.key_indices),
            value.index_select(0, self.key_indices),
            self.offsets,
            self.max_lengths,
            scaling=scaling,
            is_causal=True,
            window=sliding_window,
            dropout=dropout,
        )
