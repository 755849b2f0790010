"""The keys and values of the answers that are being written, a slot for each.

transformers' caches hold one batch until its longest answer ends, and copy themselves at every step. Here a slot is
free for the next question as soon as its answer ends, and a step writes only its own token.
"""

from collections.abc import Hashable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from visgain.decoding.steering import Steering
from visgain.models.decoder import Attend
from visgain.models.flash_attention import compute_flash_attention
from visgain.models.masked_attention import build_causal_mask
from visgain.models.packing import Packing
from visgain.models.transfer import copy_to_device

GROWTH = 128  # tokens


class Slots:
    def __init__(self, count: int, steering: Steering | None = None) -> None:
        self.count, self.steering = count, steering
        # Key or value, slot, head, position, width. For steering a layer also has marks, held as one head of width 1.
        self.layers: dict[Hashable, Tensor] = {}
        self.capacity = 0  # positions in each slot

    def reserve(self, length: int) -> None:
        """Grow every slot to hold `length` positions."""
        if length <= self.capacity:
            return
        self.capacity = length + GROWTH
        for name in self.layers:
            added_length = self.capacity - self.layers[name].shape[3]
            # Zeros, since a mask does not hide a NaN.
            self.layers[name] = nn.functional.pad(self.layers[name], (0, 0, 0, added_length))

    def store(self, name: Hashable, pairs: Tensor, slots: Tensor, positions: Tensor, length: int) -> Tensor:
        """`pairs` is laid out as token, key or value, head, width. Returns all slots, up to `length`."""
        self.reserve(length)
        if name not in self.layers:
            self.layers[name] = pairs.new_zeros(2, self.count, pairs.shape[2], self.capacity, pairs.shape[3])
        self.layers[name][:, slots, :, positions] = pairs
        return self.layers[name][:, :, :, :length]

    def filling(self, packing: Packing, attention: Attend, first_slot: int, device: torch.device) -> Attend:
        """`attention` over packed prompts, which also gives each prompt's slot a copy of its keys and values."""
        lengths, steering = [len(path) for path in packing.paths], self.steering
        is_image = copy_to_device(packing.symbols < 0, device)
        tokens = copy_to_device(np.concatenate(packing.paths), device)
        slots = copy_to_device(np.repeat(first_slot + np.arange(len(lengths)), lengths), device)
        positions = copy_to_device(np.concatenate([np.arange(length) for length in lengths]), device)
        places = slots, positions, max(lengths)
        first_queries = [steering.first_query(packing.symbols[path] < 0) for path in packing.paths] if steering else []

        def attend(layer: Any, query: Tensor, key: Tensor, value: Tensor, **more: Any) -> Tensor:
            held = self.store(layer, torch.stack([key, value], 1)[tokens], *places)
            output = attention(layer, query, key, value, **more)
            if not steering:
                return output
            sinks = torch.zeros_like(is_image) if steering.sinks is None else steering.sinks
            marks = self.store((layer, "marks"), torch.stack([is_image, sinks], 1)[tokens, :, None, None], *places)
            for number, first_query in enumerate(first_queries if layer.layer_idx in steering.layers else []):
                rows = tokens.split(lengths)[number][first_query:]
                own, own_marks = (each[:, first_slot + number, None, :, : lengths[number]] for each in (held, marks))
                key_positions = torch.arange(lengths[number], device=device)
                distances = key_positions[first_query:, None] - key_positions
                visible = build_causal_mask(distances, more.get("sliding_window"))[None]
                output[rows] = steering.attend(
                    layer.layer_idx, query[None, rows], own, own_marks, visible, more["scaling"]
                )[0]
            return output

        return attend

    def extending(self, positions: Tensor, length: int) -> Attend:
        """Attention for one more token in each of the first slots. `length` is the longest, with that token."""
        count, steering = len(positions), self.steering
        places = torch.arange(count, device=positions.device), positions, length
        behind = (positions[:, None] - torch.arange(length, device=positions.device))[:, None]
        visible = cache(lambda window: build_causal_mask(behind, window))
        unmarked = positions.new_zeros((count, 2, 1, 1), dtype=torch.bool)

        def attend(layer: Any, query: Tensor, key: Tensor, value: Tensor, scaling: float, **more: Any) -> Tensor:
            held = self.store(layer, torch.stack([key, value], 1), *places)[:, :count]
            mask = visible(more.get("sliding_window"))
            if steering and (layer.layer_idx in steering.layers or steering.vlm.dual_attention):
                # A slot's earlier prompt has left its marks beyond the end of this one.
                marks = self.store((layer, "marks"), unmarked, *places)[:, :count] & visible(None)[..., None]
                return steering.attend(layer.layer_idx, query[:, None], held, marks, mask, scaling)[:, 0]
            # Heads that share their keys stand in for several queries, so the keys are read once and not repeated.
            grouped = query.unflatten(1, (key.shape[1], -1))
            return nn.functional.scaled_dot_product_attention(
                grouped, held[0], held[1], mask[:, None], scale=scaling
            ).flatten(1, 2)

        return attend

    def build_flash_attention(self, positions: Tensor) -> Attend:
        """Attention for one more token in every slot, at `positions` [slots]. No shape depends on their values.

        Each KV head of each slot is a segment of its own, whose queries are the heads that share it.
        """
        slots = torch.arange(self.count, device=positions.device)

        @cache
        def build_segments(kv_head_count: int, group_size: int, window: int | None) -> tuple[Tensor, Tensor, Tensor]:
            lengths = (positions + 1).int().repeat_interleave(kv_head_count)
            visible_lengths = lengths.clamp(max=window or self.capacity)
            segments = torch.arange(len(lengths) + 1, dtype=torch.int32, device=positions.device)
            key_offsets = segments * self.capacity + nn.functional.pad(lengths - visible_lengths, (0, 1))
            return segments * group_size, key_offsets, visible_lengths

        def attend(layer: Any, query: Tensor, key: Tensor, value: Tensor, scaling: float, **more: Any) -> Tensor:
            keys, values = self.store(layer, torch.stack([key, value], 1), slots, positions, self.capacity)
            group_size = query.shape[1] // key.shape[1]
            query_offsets, key_offsets, lengths = build_segments(key.shape[1], group_size, more.get("sliding_window"))
            flat_query, flat_keys, flat_values = (
                states.reshape(-1, 1, query.shape[2]) for states in (query, keys, values)
            )
            return compute_flash_attention(
                flat_query,
                flat_keys,
                flat_values,
                (query_offsets, key_offsets),
                (group_size, self.capacity),
                scaling=scaling,
                key_lengths=lengths,
            ).view(query.shape)

        return attend

    def move(self, source: int, target: int, length: int) -> None:
        for held in self.layers.values():
            held[:, target, :, :length] = held[:, source, :, :length]
