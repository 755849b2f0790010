"""The output head and its cross-entropy, in chunks, so that the logits of a whole batch never exist at once."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, linear
from torch.utils.checkpoint import checkpoint

CHUNK_LOGITS = {"cpu": 6 << 20, "cuda": 256 << 20}
MAX_SAVED_LOGITS = 256 << 20  # for the backward pass, which computes them again if there are more


def compute_head_losses(head: Any, hidden_states: Tensor, labels: Tensor) -> Tensor:
    """Return the float32 cross-entropy [tokens] of `labels` [tokens], given `hidden_states` [tokens, hidden_size]."""
    compute_logits = select_logits_function(head)

    def compute_chunk(chunk_states: Tensor, chunk_labels: Tensor) -> Tensor:
        return cross_entropy(compute_logits(chunk_states).float(), chunk_labels, reduction="none")

    compute: Callable[..., Tensor] = compute_chunk
    if torch.is_grad_enabled() and len(labels) * head.out_features > MAX_SAVED_LOGITS:
        compute = partial(checkpoint, compute_chunk, use_reentrant=False)
    chunk_length = max(1, CHUNK_LOGITS[hidden_states.device.type] // head.out_features)
    chunks = zip(hidden_states.split(chunk_length), labels.split(chunk_length), strict=True)
    return torch.cat([compute(*chunk) for chunk in chunks])


def select_logits_function(head: Any) -> Callable[[Tensor], Tensor]:
    """A gain is a difference of losses, so without gradients the logits are never rounded to bfloat16."""
    if head.weight.dtype == torch.float32 or head.bias is not None or torch.is_grad_enabled():
        return head
    if not head.weight.is_cpu:
        return lambda states: torch.mm(states, head.weight.T, out_dtype=torch.float32)
    weight = head.weight.float()
    return lambda states: linear(states.float(), weight)
