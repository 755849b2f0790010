"""The loss at chosen tokens of many conversations. Scoring and training share this one forward pass."""

import inspect
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from visgain.models.chat import Tokens
from visgain.models.compilation import run_compiled_decoder_layer
from visgain.models.decoder import Attend, DecoderInputs, build_decoder_inputs, forward_selected_tokens, run_decoder
from visgain.models.flash_attention import FlashAttention
from visgain.models.head import compute_head_losses
from visgain.models.masked_attention import MaskedAttention
from visgain.models.packing import Packing, Segment, pack_sequences
from visgain.models.transfer import copy_to_device
from visgain.models.views import View, plain_inputs
from visgain.models.vlm import Vlm

MAX_SELECTED_FRACTION = 0.6  # of a row's tokens. With more, running the last layer on only those saves nothing
NOT_FINITE = "the model gave a loss that is not finite: check its weights, or set model.dtype to float32"


@dataclass
class Row:
    tokens: Tokens
    views: list[View]  # in the order of their tokens
    targets: np.ndarray  # indices into the ids of the tokens whose loss is wanted

    @property
    def shown(self) -> list[View]:
        """A conversation that was cut short may have lost its last images."""
        return self.views[: self.tokens.images]

    @property
    def labels(self) -> np.ndarray:
        return self.tokens.ids[self.targets]


def token_losses(vlm: Vlm, rows: list[Row]) -> Tensor:
    """The cross-entropy of every target, row after row, in float32. The views that are shown must be encoded."""
    if vlm.family is None:
        return torch.cat([plain_losses(vlm, row) for row in rows])
    packing, inputs = pack_rows(vlm, [(deciding_ids(vlm, row), row.shown) for row in rows])
    predicting = np.concatenate([path[row.targets - 1] for path, row in zip(packing.paths, rows, strict=True)])
    hidden_states = compute_hidden_states(vlm, packing, inputs, predicting)
    labels = copy_to_device(np.concatenate([row.labels for row in rows]), vlm.device)
    return compute_head_losses(vlm.model.get_output_embeddings(), hidden_states, labels)


def compute_hidden_states(vlm: Vlm, packing: Packing, inputs: DecoderInputs, indices: np.ndarray) -> Tensor:
    """Return the last hidden states at `indices` of the row. The last layer skips what they do not depend on."""
    segments = packing.trim_segments(indices)
    selected = np.concatenate([segment.path[segment.first_query :] for segment in segments])
    forward_last_layer = None
    if (
        len(selected) <= MAX_SELECTED_FRACTION * len(packing.symbols)
        and len(inputs.deepstack_embeddings) < len(vlm.language_model.layers)
        and not torch.is_grad_enabled()  # it bypasses the layer's hooks, which FSDP needs
    ):
        run_compiled = partial(run_compiled_decoder_layer, forward_selected_tokens)
        forward_last_layer = partial(
            run_compiled if vlm.is_compiled else forward_selected_tokens,
            attend=build_attention(vlm, packing, segments),
            indices=copy_to_device(selected, vlm.device),
        )
        indices = np.searchsorted(selected, indices)
    attend = build_attention(vlm, packing, packing.segments)
    hidden_states = run_decoder(vlm, inputs, attend, forward_last_layer)
    return hidden_states.index_select(0, copy_to_device(indices, vlm.device))


def build_attention(vlm: Vlm, packing: Packing, segments: list[Segment]) -> Attend:
    assert vlm.family
    is_image = packing.symbols < 0
    bidirectional = vlm.family.bidirectional and bool(is_image.any())
    if vlm.has_flash_attention and not bidirectional and not vlm.dual_attention:
        return FlashAttention.from_segments(segments, vlm.device)
    return MaskedAttention(segments, is_image, vlm.device, bidirectional, vlm.dual_attention)


def deciding_ids(vlm: Vlm, row: Row) -> np.ndarray:
    """Nothing from the last target on can change a loss, but under dual attention an image does."""
    ids, end = row.tokens.ids, row.targets[-1]
    return ids if vlm.dual_attention and vlm.chat.image_token_id in ids[end:] else ids[:end]


def plain_losses(vlm: Vlm, row: Row) -> Tensor:
    """The model's own forward pass, on its processor's own output."""
    inputs = plain_inputs(vlm, row.tokens.text, row.shown).to(vlm.device, vlm.dtype)
    targets = torch.from_numpy(row.targets).to(vlm.device)
    vlm.tower.eval()
    if "logits_to_keep" in inspect.signature(vlm.model.forward).parameters:
        logits = vlm.model(**inputs, use_cache=False, logits_to_keep=targets - 1).logits[0]
    else:
        # From the end, since a model may put its image in front of the ids.
        logits = vlm.model(**inputs, use_cache=False).logits[0, targets - 1 - inputs["input_ids"].shape[1]]
    return cross_entropy(logits.float(), torch.from_numpy(row.labels).to(vlm.device), reduction="none")


def pack_rows(
    vlm: Vlm, rows: list[tuple[np.ndarray, list[View]]], unshare_last_token: bool = False
) -> tuple[Packing, DecoderInputs]:
    """Pack token ids with their encoded views. The packing has multimodal positions where the model does."""
    assert vlm.family
    image_embeddings, view_symbols = project_views(vlm, [view for _, views in rows for view in views])
    sequences = [as_symbols(vlm, ids, views, view_symbols) for ids, views in rows]
    packing = pack_sequences(sequences, vlm.dual_attention, unshare_last_token)
    embeddings = vlm.model.get_input_embeddings()(copy_to_device(packing.symbols.clip(min=0), vlm.device))
    image_indices = None
    deepstack_embeddings: list[Tensor] = []
    if view_symbols:
        is_image = packing.symbols < 0
        image_indices = copy_to_device(np.flatnonzero(is_image), vlm.device)
        gathered = image_embeddings.index_select(0, copy_to_device(-1 - packing.symbols[is_image], vlm.device))
        first_level, *deepstack_embeddings = gathered.to(embeddings.dtype).split(embeddings.shape[-1], dim=-1)
        embeddings = embeddings.index_copy(0, image_indices, first_level)
    if vlm.family.positions:
        packing.positions = np.tile(packing.positions, (3, 1))
        for (ids, views), path in zip(rows, packing.paths, strict=True):
            if views:
                layouts = torch.cat([view.layout for view in views])
                positions = vlm.family.positions(vlm.model.base_model, torch.from_numpy(ids), layouts)
                packing.positions[:, path] = positions.numpy()
    inputs = build_decoder_inputs(vlm, embeddings, packing.positions)
    inputs.image_indices = image_indices
    inputs.deepstack_embeddings = deepstack_embeddings
    return packing, inputs


def project_views(vlm: Vlm, views: list[View]) -> tuple[Tensor, dict[View, np.ndarray]]:
    """The embeddings of all image tokens, and the symbols of each view. Symbol -1 - n stands for embedding n."""
    assert vlm.family
    distinct = sorted(dict.fromkeys(views), key=lambda view: view.is_soft)
    if not distinct:
        return torch.empty(0), {}
    token_counts = {view: int(np.sum(view.token_ids == vlm.chat.image_token_id)) for view in distinct}
    features = [copy_to_device(view.features, vlm.device) for view in distinct if view.features is not None]
    layouts = [view.layout for view in distinct if not view.is_soft]
    parts = [vlm.family.project(vlm.model.base_model, features, layouts)] if features else []
    if (soft_image := vlm.soft_image) is not None:
        # An image with more tokens than a square one goes through the rows again.
        soft_counts = (token_counts[view] for view in distinct if view.is_soft)
        parts += [soft_image[torch.arange(count, device=vlm.device) % len(soft_image)] for count in soft_counts]
    embeddings = torch.cat(parts)
    ends = np.cumsum(list(token_counts.values()))
    assert len(embeddings) == ends[-1], f"{len(embeddings)} embeddings for {ends[-1]} image tokens"
    return embeddings, dict(zip(distinct, np.split(-1 - np.arange(ends[-1]), ends[:-1]), strict=True))


def as_symbols(vlm: Vlm, ids: np.ndarray, views: list[View], view_symbols: dict[View, np.ndarray]) -> np.ndarray:
    """Image tokens all have one id. As symbols they differ by image, so equal symbols mean equal embeddings."""
    symbols = ids.astype(np.int64)
    if views:
        is_image = ids == vlm.chat.image_token_id
        # The ids may end before the last images.
        symbols[is_image] = np.concatenate([view_symbols[view] for view in views])[: is_image.sum()]
    return symbols
