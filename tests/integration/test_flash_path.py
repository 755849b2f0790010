"""The GPU's code path on a CPU: variable-length attention, static decode steps, and host synchronizations."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests import tiny
from tests.flash_reference import register_flash_reference
from tests.gradients import assert_gradients_match_plain
from tests.parity import assert_answers_match_generate, assert_matches_plain, load_on_cpu, plain_for
from tests.samples import MIXED, record
from visgain.models import head, views
from visgain.models.families import idefics3_position_ids
from visgain.models.flash_attention import FlashAttention
from visgain.models.forward import token_losses
from visgain.models.masked_attention import MaskedAttention
from visgain.models.packing import pack_sequences
from visgain.models.trial import build_probe_rows

CPU = torch.device("cpu")
PARITY_CHECK_CALLS = 5  # at most, in loading a tiny model


class GroupedAttentionModule(torch.nn.Module):
    num_key_value_groups = 2


@given(
    sequences=st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=9), min_size=1, max_size=6),
    window=st.sampled_from([None, 1, 3]),
    data=st.data(),
)
def test_packed_attention_matches_attention_over_each_sequence(sequences, window, data):
    packing = pack_sequences(list(map(np.array, sequences)))
    row_length = len(packing.symbols)
    generator = torch.Generator().manual_seed(0)
    query, key, value = (torch.randn(row_length, heads, 8, generator=generator) for heads in (4, 2, 2))
    expected = torch.empty_like(query)
    for path in packing.paths:
        distances = torch.arange(len(path))[:, None] - torch.arange(len(path))
        mask = (distances >= 0) & (distances < (window or len(path)))
        by_head = (states[path].transpose(0, 1) for states in (query, key, value))
        expected[path] = scaled_dot_product_attention(*by_head, mask, scale=0.3, enable_gqa=True).transpose(0, 1)

    required = data.draw(st.lists(st.integers(0, row_length - 1), min_size=1))
    for segments in (packing.segments, packing.trim_segments(np.array(required))):
        indices = np.concatenate([segment.path[segment.first_query :] for segment in segments])
        assert set(required) <= set(indices)
        for attend in (
            FlashAttention.from_segments(segments, CPU),
            MaskedAttention(segments, packing.symbols < 0, CPU),
        ):
            with register_flash_reference():
                output = attend(
                    GroupedAttentionModule(), query[indices], key, value, scaling=0.3, sliding_window=window
                )
            torch.testing.assert_close(output, expected[indices])


@pytest.mark.parametrize("family", tiny.FAST_FAMILIES)
def test_flash_gains_match_two_plain_passes(score, tiny_model, family, flash_calls, capsys):
    run = score(model=tiny_model(family), settings={"score.batch_tokens": 400})
    assert "plain path" not in capsys.readouterr().err
    assert_matches_plain(run, plain_for(tiny_model(family)))
    assert (len(flash_calls) > PARITY_CHECK_CALLS) == (family != "gemma3")  # whose images attend bidirectionally


@pytest.mark.parametrize("family", ["idefics3", "llava_next", "qwen3_vl"])
def test_flash_gradients_match_the_plain_model(score, tiny_model, family, flash_calls, monkeypatch):
    monkeypatch.setattr(head, "MAX_SAVED_LOGITS", 0)
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 2000)
    assert_gradients_match_plain(score, tiny_model(family), micro_batch_tokens=200)
    assert len(flash_calls) > PARITY_CHECK_CALLS


@pytest.mark.parametrize("family", tiny.FAST_FAMILIES)
def test_static_decode_steps_match_generate(tmp_path, images, tiny_model, family, flash_calls, monkeypatch):
    monkeypatch.setattr("visgain.decoding.slots.GROWTH", 3)
    assert_answers_match_generate(tmp_path, tiny_model(family))
    slots_times_heads = 4 * tiny.SIZES["num_attention_heads"]
    assert flash_calls.count(slots_times_heads) >= 15 * tiny.SIZES["num_hidden_layers"]


def raise_runtime_error(*arguments, **options):
    raise RuntimeError("invalid configuration argument")


@pytest.mark.parametrize(
    ("attention", "reason"),
    [(raise_runtime_error, "invalid configuration"), (lambda query, *_, **__: query, "differ by")],
)
def test_wrong_static_decode_step_falls_back(
    tmp_path, images, llava, flash_calls, monkeypatch, capsys, attention, reason
):
    monkeypatch.setattr("visgain.decoding.slots.compute_flash_attention", attention)
    assert_answers_match_generate(tmp_path, llava)
    assert reason in capsys.readouterr().err


def test_last_layer_has_queries_only_for_answers(score, llava, flash_calls):
    score(MIXED[2:3], llava)  # the parity check is cached
    flash_calls.clear()
    run = score([record("a.png", "What? " * 20, "A red circle.")], llava)
    first_layer, last_layer = flash_calls
    assert last_layer == 2 * run.done["tokens"] < first_layer / 4


def test_batches_bound_the_keys_gathered_for_a_shared_prefix(score, llava, flash_calls, monkeypatch):
    key_counts, from_segments = [], FlashAttention.from_segments

    def count_keys(segments, device):
        key_counts.append(sum(len(segment.path) for segment in segments))
        return from_segments(segments, device)

    monkeypatch.setattr("visgain.scoring.engine.MAX_KEYS_PER_TOKEN", 0.25)
    monkeypatch.setattr(FlashAttention, "from_segments", count_keys)
    score([record("a.png", f"{number}?", "Yes.") for number in range(40)], llava, settings={"score.batch_tokens": 4000})
    assert 500 < max(key_counts) <= 1000


class BlockingCopyRecorder(TorchDispatchMode):
    """The meta device has no values, so reading any raises. This finds the other way to wait: a blocking copy."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        output = operation(*args, **(kwargs or {}))
        tensors = [leaf for leaf in tree_leaves((args, kwargs, output)) if isinstance(leaf, torch.Tensor)]
        is_mixed = {tensor.device.type for tensor in tensors if tensor.ndim or tensor.is_meta} == {"cpu", "meta"}
        is_async = (kwargs or {}).get("non_blocking") or (
            operation is torch.ops.aten.copy_.default and True in args[2:]
        )
        has_mask_index = "index" in operation.__name__ and any(t.is_meta and t.dtype == torch.bool for t in tensors)
        if (is_mixed and not is_async) or has_mask_index:
            self.operations.append(operation)
        return output


@pytest.mark.parametrize("family", tiny.FAST_FAMILIES)
def test_forward_pass_never_synchronizes_with_the_host(tiny_model, family, flash_calls, monkeypatch):
    vlm = load_on_cpu(tiny_model(family), dtype="bfloat16")
    vlm.device = torch.device("meta")
    vlm.model.to(vlm.device)
    for module, position_ids in list(idefics3_position_ids.items()):  # computed once, by the parity check
        idefics3_position_ids[module] = position_ids.to(vlm.device) if module in vlm.tower.modules() else position_ids
    for limits in (head.CHUNK_LOGITS, views.TILES_AT_ONCE, views.PATCHES_AT_ONCE):
        monkeypatch.setitem(limits, "meta", limits["cuda"])
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: torch.no_grad())
    with torch.no_grad(), BlockingCopyRecorder() as recorder:
        rows = build_probe_rows(vlm)
        losses = token_losses(vlm, rows)
        assert recorder.operations == []
        torch.ones(2).to(vlm.device)
        assert len(recorder.operations) == 1
    assert (losses.shape, losses.dtype) == ((sum(len(row.targets) for row in rows),), torch.float32)
