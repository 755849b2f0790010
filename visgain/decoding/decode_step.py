"""One more token for each active request."""

import sys
from collections.abc import Callable

import numpy as np
from torch import Tensor

from visgain.decoding.cuda_graph import GraphedFunction
from visgain.decoding.requests import Request
from visgain.decoding.slots import Slots
from visgain.errors import one_line
from visgain.models.decoder import DecoderInputs, RotaryEmbeddings, build_decoder_inputs, run_decoder
from visgain.models.memory import is_out_of_memory
from visgain.models.transfer import copy_to_device
from visgain.models.vlm import Vlm

MAX_RELATIVE_ERROR = 0.25  # of the hidden states. Rounding in bfloat16 stays well below


class DecodeStep:
    """With flash attention every slot takes part, active or not, so that the shapes are static for a CUDA graph.

    The first such step is compared with the dynamic one, which takes over after a failure or a mismatch.
    """

    def __init__(self, vlm: Vlm, slots: Slots) -> None:
        self.vlm = vlm
        self.slots = slots
        self.is_static = vlm.has_flash_attention and not slots.steering
        self.is_checked = False
        self.graph: GraphedFunction | None = None
        self.graph_capacity = 0  # of the KV cache whose addresses `graph` has

    def __call__(self, requests: list[Request]) -> Tensor:
        """Return the last hidden states [requests, hidden_size]. `requests` are in the order of their slots."""
        max_length = max(request.length for request in requests)
        self.slots.reserve(max_length)
        if self.is_static and not self.is_checked:
            self.is_checked = True
            if failure_reason := self.find_mismatch(requests, max_length):
                self.is_static = False
                self.graph = None
                print(f"note: {self.vlm.name} decodes without a CUDA graph: {failure_reason}", file=sys.stderr)
        return self.run_static(requests) if self.is_static else self.run_dynamic(requests, max_length)

    def find_mismatch(self, requests: list[Request], max_length: int) -> str | None:
        expected = self.run_dynamic(requests, max_length).float()
        try:
            error = float((self.run_static(requests) - expected).norm() / expected.norm())
        except Exception as failure:
            if is_out_of_memory(failure):
                raise
            return f"it failed with {type(failure).__name__}: {one_line(failure, 200)}"
        return None if error <= MAX_RELATIVE_ERROR else f"its hidden states differ by {error:.3g} of their norm"

    def build_inputs(self, requests: list[Request], slot_count: int) -> tuple[DecoderInputs, Tensor]:
        """Return the inputs for `slot_count` slots, and the index in each slot's KV cache to write to."""
        columns = np.zeros((3, slot_count), np.int64)
        for slot, request in enumerate(requests):
            columns[:, slot] = request.written[-1], request.length - 1, request.length - 1 + request.shift
        token_ids, cache_indices = copy_to_device(columns[:2], self.vlm.device)
        embeddings = self.vlm.model.get_input_embeddings()(token_ids)
        return build_decoder_inputs(self.vlm, embeddings, positions=columns[2]), cache_indices

    def run_dynamic(self, requests: list[Request], max_length: int) -> Tensor:
        inputs, cache_indices = self.build_inputs(requests, len(requests))
        return run_decoder(self.vlm, inputs, self.slots.extending(cache_indices, max_length))

    def run_static(self, requests: list[Request]) -> Tensor:
        inputs, cache_indices = self.build_inputs(requests, self.slots.count)
        arguments = inputs.hidden_states, inputs.rotary_embeddings, cache_indices
        return self.get_graphed_layers(arguments)(*arguments)[: len(requests)]

    def get_graphed_layers(self, arguments: tuple[object, ...]) -> Callable[..., Tensor]:
        if self.vlm.device.type != "cuda":
            return self.run_layers
        if self.graph is None or self.graph_capacity != self.slots.capacity:
            self.graph = None  # frees its memory pool before the next capture
            self.graph = GraphedFunction(self.run_layers, *arguments)
            self.graph_capacity = self.slots.capacity
        return self.graph

    def run_layers(
        self, hidden_states: Tensor, rotary_embeddings: dict[str | None, RotaryEmbeddings], cache_indices: Tensor
    ) -> Tensor:
        attend = self.slots.build_flash_attention(cache_indices)
        return run_decoder(self.vlm, DecoderInputs(hidden_states, rotary_embeddings), attend)
