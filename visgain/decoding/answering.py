"""Answers to a stream of questions. Those about one image share its features and their common prefix."""

from collections.abc import Iterable, Iterator
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor

from visgain.decoding.decode_step import DecodeStep
from visgain.decoding.methods import Decoder
from visgain.decoding.requests import Request
from visgain.decoding.slots import Slots
from visgain.models.decoder import run_decoder
from visgain.models.features import Features
from visgain.models.forward import Row, build_attention, pack_rows
from visgain.models.packing import BATCH_TOKENS, pack_sequences
from visgain.models.transfer import copy_to_device
from visgain.models.views import plain_inputs
from visgain.models.vlm import Vlm


@torch.no_grad()
def answer_groups(
    features: Features, groups: Iterable[list[Request]], batch_size: int, decoder: Decoder
) -> Iterator[Request]:
    """Each request once it has `written` a stop token or reached its limit, in no set order.

    A group holds the requests about one image. It starts as a whole, unless it is larger than the batch.
    """
    vlm, stops, width = features.vlm, features.vlm.stop_token_ids, decoder.streams
    if vlm.family is None:
        yield from (answer_plainly(vlm, request) for group in groups for request in group)
        return
    slots = Slots(batch_size * width, decoder.steering)
    decode_step = DecodeStep(vlm, slots)
    parts = (group[start : start + batch_size] for group in groups for start in range(0, len(group), batch_size))
    waiting = next(parts, [])
    active: list[Request] = []  # in the order of their slots
    while active or waiting:
        starting: list[Request] = []
        tokens = 0
        # A pass costs a reading of all the weights, so prompts wait until several can share it.
        has_room = len(active) <= batch_size * 3 // 4
        while has_room and 0 < len(waiting) <= batch_size - len(active) - len(starting):
            tokens += width * len(pack_sequences([request.prompt for request in waiting]).symbols)
            starting += waiting
            waiting = next(parts, [])
            has_room = tokens < BATCH_TOKENS[vlm.device.type]
        moving = starting or active
        streams = [stream for request in moving for stream in request.streams]
        features.encode(view for request in starting for stream in request.streams for view in stream.views)
        hidden = read_prompts(vlm, streams, slots, len(active) * width) if starting else decode_step(streams)
        logits = vlm.model.get_output_embeddings()(hidden)
        for request, token in zip(moving, decoder.choose(logits, moving), strict=True):
            request.written.append(token)
        active += starting
        for place in reversed(range(len(active))):
            if active[place].written[-1] in stops or len(active[place].written) >= active[place].limit:
                yield active[place]
                last = active.pop()
                if place < len(active):
                    for offset, stream in enumerate(last.streams):
                        slots.move(len(active) * width + offset, place * width + offset, stream.length - 1)
                    active[place] = last


def answer_plainly(vlm: Vlm, request: Request) -> Request:
    # A checkpoint's own settings may sample, or penalise repeats.
    greedy = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "no_repeat_ngram_size": 0}
    inputs = plain_inputs(vlm, request.text, request.views).to(vlm.device, vlm.dtype)
    output = vlm.model.generate(**inputs, **greedy, max_new_tokens=request.limit, eos_token_id=vlm.stop_token_ids)
    request.written = output[0, len(request.prompt) :].tolist()
    return request


def read_prompts(vlm: Vlm, requests: list[Request], slots: Slots, first_slot: int) -> Tensor:
    rows = [(request.prompt, request.views) for request in requests]
    packing, inputs = pack_rows(vlm, rows, unshare_last_token=bool(slots.steering))
    attend = slots.filling(packing, build_attention(vlm, packing, packing.segments), first_slot, vlm.device)
    with slots.steering.reading_prompts() if slots.steering else nullcontext():
        hidden = run_decoder(vlm, inputs, attend)
    last_indices = np.array([path[-1] for path in packing.paths])
    for request, position in zip(requests, np.atleast_2d(packing.positions)[0, last_indices].tolist(), strict=True):
        request.shift = position + 1 - len(request.prompt)
    return hidden[copy_to_device(last_indices, vlm.device)]


@torch.no_grad()
def probe_prefill(vlm: Vlm, rows: list[Row]) -> tuple[Tensor, None]:
    """Return the last token's log-probabilities for each of `rows`, through the graph that decode steps also use."""
    requests = [Request("", row.tokens.text, row.tokens.ids, row.views, limit=1) for row in rows]
    logits = vlm.model.get_output_embeddings()(read_prompts(vlm, requests, Slots(len(requests)), 0))
    return logits.float().log_softmax(-1), None
