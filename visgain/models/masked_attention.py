"""Attention over padded buckets of segments, for any device and dtype, and for masks that flash attention lacks."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from visgain.models.packing import Segment
from visgain.models.transfer import copy_to_device

BUCKET_TOKENS = 16384  # bounds what is gathered at once, however many sequences share a prefix
BUCKET_FILL = 0.8  # a segment joins a bucket if it has at least this fraction of the longest one's keys


@dataclass
class Bucket:
    """Segments of similar length, padded on the right, where causal attention never looks."""

    is_square: bool  # there is a query for every key, so causal attention needs no mask
    query_indices: Tensor  # [segments, queries]
    key_indices: Tensor  # [segments, keys]
    query_positions: Tensor  # [segments, queries]
    is_image: Tensor  # [segments, keys]
    masks: dict[int | None, Tensor] = field(default_factory=dict, init=False)  # by sliding window

    def compute_distances(self) -> Tensor:
        """Return [segments, queries, keys]: the query's position minus the key's."""
        return self.query_positions[..., None] - torch.arange(self.is_image.shape[1], device=self.is_image.device)


class MaskedAttention:
    """With `bidirectional`, the tokens of an image all attend to one another.

    `dual` is LACING's attention: a softmax over all image tokens, plus one over the text so far.
    """

    def __init__(
        self,
        segments: list[Segment],
        is_image: np.ndarray,
        device: torch.device,
        bidirectional: bool = False,
        dual: bool = False,
    ) -> None:
        self.bidirectional = bidirectional
        self.dual = dual
        self.buckets: list[Bucket] = []
        query_offsets = np.cumsum([0, *(segment.query_count for segment in segments)])
        output_indices = np.empty(query_offsets[-1], np.int64)
        output_count = 0
        for members in group_into_buckets(segments):
            is_square = has_short_prefix(segments[members[0]])
            key_count = len(segments[members[0]].path)
            query_count = key_count if is_square else max(segments[index].query_count for index in members)
            query_indices, query_positions = np.zeros((2, len(members), query_count), np.int64)
            key_indices = np.zeros((len(members), key_count), np.int64)
            key_is_image = np.zeros((len(members), key_count), bool)
            for row, index in enumerate(members):
                segment = segments[index]
                first_position = 0 if is_square else segment.first_query
                columns = np.arange(segment.first_query, len(segment.path)) - first_position
                queries = np.arange(query_offsets[index], query_offsets[index + 1])
                query_indices[row, columns] = queries
                query_positions[row] = np.minimum(first_position + np.arange(query_count), key_count - 1)
                key_indices[row, : len(segment.path)] = segment.path
                key_is_image[row, : len(segment.path)] = is_image[segment.path]
                output_indices[queries] = output_count + columns
                output_count += query_count
            arrays = query_indices, key_indices, query_positions, key_is_image
            self.buckets.append(Bucket(is_square, *(copy_to_device(array, device) for array in arrays)))
        self.output_indices = copy_to_device(output_indices, device)

    def __call__(self, module: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        window = options.get("sliding_window")
        outputs = []
        for bucket in self.buckets:
            attend = partial(
                sdpa_attention_forward,
                module,
                gather_by_head(query, bucket.query_indices),
                gather_by_head(key, bucket.key_indices),
                gather_by_head(value, bucket.key_indices),
                **options,
            )
            if self.dual:
                output = compute_dual_attention(attend, bucket, window)
            else:
                output = attend(self.get_mask(bucket, window))[0]
            outputs.append(output.flatten(0, 1))
        return torch.cat(outputs).index_select(0, self.output_indices)

    def get_mask(self, bucket: Bucket, window: int | None) -> Tensor | None:
        """Return None for plain causal attention, which has the faster kernel."""
        key_count = bucket.key_indices.shape[1]
        if bucket.is_square and not self.bidirectional and key_count <= (window or key_count):
            return None
        if window not in bucket.masks:
            distances = bucket.compute_distances()
            is_visible = distances >= 0
            if self.bidirectional:
                # The tokens of one image share a rank, between those of the text tokens around them.
                ranks = (~bucket.is_image).cumsum(1) * 2 + bucket.is_image
                is_visible = ranks.gather(1, bucket.query_positions)[..., None] >= ranks[:, None]
            bucket.masks[window] = (is_visible & (distances < (window or key_count)))[:, None]
        return bucket.masks[window]


def gather_by_head(states: Tensor, indices: Tensor) -> Tensor:
    """From [tokens, heads, head_dim] to [segments, heads, length, head_dim]."""
    return states.index_select(0, indices.flatten()).unflatten(0, indices.shape).transpose(1, 2)


def compute_dual_attention(attend: Callable[[Tensor], Any], bucket: Bucket, window: int | None) -> Tensor:
    def attend_to(is_visible: Tensor) -> Tensor:
        has_keys = is_visible.any(-1, keepdim=True)  # some kernels give NaN for a query without any
        return attend((is_visible | ~has_keys)[:, None])[0] * has_keys[..., None]

    is_image = bucket.is_image[:, None]
    return attend_to(is_image) + attend_to(~is_image & build_causal_mask(bucket.compute_distances(), window))


def build_causal_mask(distances: Tensor, window: int | None) -> Tensor:
    """`distances` is the query's position minus the key's."""
    return (distances >= 0) & (distances < window) if window else distances >= 0


def has_short_prefix(segment: Segment) -> bool:
    """Dummy queries for such a prefix cost less than a mask, since the causal kernel skips half of the scores."""
    return segment.first_query <= segment.query_count


def group_into_buckets(segments: list[Segment]) -> list[list[int]]:
    """Return the indices into `segments` of each bucket's members, the longest first."""
    sort_keys = [(has_short_prefix(segment), len(segment.path)) for segment in segments]
    buckets: list[list[int]] = []
    for index in sorted(range(len(segments)), key=sort_keys.__getitem__, reverse=True):
        is_square, key_count = sort_keys[index]
        if buckets:
            bucket_is_square, max_key_count = sort_keys[buckets[-1][0]]
            has_capacity = (len(buckets[-1]) + 1) * max_key_count <= BUCKET_TOKENS
            if has_capacity and is_square == bucket_is_square and key_count >= BUCKET_FILL * max_key_count:
                buckets[-1].append(index)
                continue
        buckets.append([index])
    return buckets
