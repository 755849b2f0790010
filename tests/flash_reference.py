"""CPU kernels for aten's variable-length flash attention, so that the GPU's code path runs without a GPU.

They follow its documented semantics, one segment at a time. tests/gpu/test_cuda.py compares them with the real ones.
"""

from contextlib import contextmanager

import torch


def iter_attention_weights(query, key, offsets, max_lengths, is_causal, scale, window_size_left, seqused_k=None):
    """Yield each segment's query slice, key slice, and weights [heads, queries, keys]."""
    assert offsets[0].dtype == offsets[1].dtype == torch.int32
    assert query.dtype == key.dtype
    query_offsets, key_offsets = (tensor.tolist() for tensor in offsets)
    assert query_offsets[-1] == len(query)
    for index in range(len(query_offsets) - 1):
        rows = slice(query_offsets[index], query_offsets[index + 1])
        key_end = key_offsets[index + 1] if seqused_k is None else key_offsets[index] + int(seqused_k[index])
        columns = slice(key_offsets[index], key_end)
        queries, keys = query[rows].float(), repeat_heads(key[columns], query)
        assert len(queries) <= max_lengths[0]
        assert len(keys) <= max_lengths[1]
        distances = torch.arange(len(keys) - len(queries), len(keys))[:, None] - torch.arange(len(keys))
        is_hidden = (distances < 0) & is_causal
        if window_size_left is not None:
            is_hidden |= distances > window_size_left
        scores = torch.einsum("qhd,khd->hqk", queries, keys) * scale
        yield rows, columns, scores.masked_fill(is_hidden, -torch.inf).softmax(-1)


def repeat_heads(states, query):
    return states.float().repeat_interleave(query.shape[1] // states.shape[1], dim=1)


def forward(query, key, value, query_offsets, key_offsets, max_query, max_key, dropout, is_causal, debug, **options):
    output = torch.empty_like(query)
    geometry = (query_offsets, key_offsets), (max_query, max_key), is_causal
    limits = options.get("window_size_left"), options.get("seqused_k")
    with torch.autocast("cpu", enabled=False):
        for rows, columns, weights in iter_attention_weights(query, key, *geometry, options["scale"], *limits):
            output[rows] = torch.einsum("hqk,khd->qhd", weights, repeat_heads(value[columns], query))
    rng_state, unused = torch.zeros(2, dtype=torch.uint64), torch.zeros((), dtype=torch.uint64)
    return output, torch.zeros(query.shape[1], len(query)), rng_state, unused, query.new_empty(0)


def backward(gradient, query, key, value, output, logsumexp, *arguments, scale, window_size_left=None, **_):
    geometry = arguments[:2], arguments[2:4], arguments[5]
    gradients = [torch.zeros_like(states) for states in (query, key, value)]
    for rows, columns, weights in iter_attention_weights(query, key, *geometry, scale, window_size_left):
        output_gradient = gradient[rows].float()
        weight_gradient = torch.einsum("qhd,khd->hqk", output_gradient, repeat_heads(value[columns], query))
        score_gradient = scale * weights * (weight_gradient - (weights * weight_gradient).sum(-1, keepdim=True))
        gradients[0][rows] = torch.einsum("hqk,khd->qhd", score_gradient, repeat_heads(key[columns], query))
        for total, factors in zip(
            gradients[1:], [(score_gradient, query[rows]), (weights, output_gradient)], strict=True
        ):
            by_query_head = torch.einsum("hqk,qhd->khd", factors[0], factors[1].float())
            total[columns] = by_query_head.unflatten(1, (key.shape[1], -1)).sum(2)
    return tuple(gradients)


@contextmanager
def register_flash_reference():
    """The list that it gives receives the query count of each forward call."""
    query_counts = []

    def count_and_forward(query, *arguments, **options):
        query_counts.append(len(query))
        return forward(query, *arguments, **options)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", count_and_forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield query_counts
