"""All that is particular to a family of models on the fast path. Any other model takes the plain path."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from visgain.models.qwen_vision import patch_qwen_encoder, precompute_indices
from visgain.models.transfer import copy_to_device

# The check at start-up sees one short record, so it can't vouch for attention that changes in long ones, or for a
# tower that takes tiles of many sizes. These are known to do neither in a way that packing misses.
TEXT_MODELS = {"llama", "mistral", "qwen2", "qwen3", "gemma3_text", "qwen2_vl_text", "qwen2_5_vl_text", "qwen3_vl_text"}
TOWERS = ("idefics3", "smolvlm", "clip", "siglip_", "internvl", "qwen")

idefics3_position_ids: WeakKeyDictionary[torch.nn.Module, Tensor] = WeakKeyDictionary()


@dataclass(frozen=True)
class Family:
    """Each function takes the model without its output head. A layout is the processor's output named `layout`."""

    encode: Callable[[Any, Tensor, Any], Tensor]  # pixels, layouts -> the frozen tower's features, by tile or patch
    project: Callable[[Any, list[Tensor], Any], Tensor]  # each image's features, layouts -> all their embeddings
    layout: str | None = None
    tiled: bool = True  # the pixels are tiles of one size, which the tower encodes apart
    bidirectional: bool = False  # an image's tokens all see one another
    positions: Callable[[Any, Tensor, Tensor], Tensor] | None = None  # ids, layouts -> axis, token
    image_options: Callable[[Any], dict[str, Any]] = lambda config: {}
    patch_encoder: Callable[[Any, bool], None] | None = None  # the tower, and whether flash attention is available


@contextmanager
def passing_through(*projectors: Any) -> Iterator[None]:
    """Make each projector return its input, a row for each token, so that the model's own code gives the features."""

    def own_input(projector: Any, states: Tensor) -> Tensor:
        return states.reshape(*states.shape[:-2], -1, getattr(projector, "hidden_size", states.shape[-1]))

    for projector in projectors:
        projector.forward = partial(own_input, projector)
    try:
        yield
    finally:
        for projector in projectors:
            del projector.forward


def last_layer(model: Any, tiles: Tensor, _: None) -> Tensor:
    return model.get_encoder("image")(pixel_values=tiles).last_hidden_state


def idefics3_encode(model: Any, tiles: Tensor, _: None) -> Tensor:
    """Every tile is full, so it needs no attention mask and has the same position ids."""
    encoder = model.get_encoder("image")
    embeddings = encoder.embeddings
    if embeddings not in idefics3_position_ids:
        # They are rounded from fractions, which for some tile sizes does not give 0, 1, 2 and so on.
        def save_position_ids(module: Any, inputs: tuple[Tensor]) -> None:
            idefics3_position_ids[embeddings] = inputs[0]

        mask = tiles.new_ones(1, *(side // encoder.patch_size for side in tiles.shape[2:]), dtype=torch.bool)
        with embeddings.position_embedding.register_forward_pre_hook(save_position_ids):
            embeddings(tiles[:1], mask)
    states = embeddings.patch_embedding(tiles).flatten(2).transpose(1, 2).contiguous()
    states = states + embeddings.position_embedding(idefics3_position_ids[embeddings])
    for layer in encoder.encoder.layers:
        states = layer(states, None)
    return encoder.post_layernorm(states)


def by_connector(model: Any, features: list[Tensor], _: Any) -> Tensor:
    return model.connector(torch.cat(features)).flatten(0, 1)


def by_projector(model: Any, features: list[Tensor], _: Any) -> Tensor:
    return model.multi_modal_projector(torch.cat(features)).flatten(0, 1)


def one_tile(config: Any) -> dict[str, Any]:
    return {"do_image_splitting": False, "size": {"longest_edge": config.vision_config.image_size}}


def llava_encode(model: Any, tiles: Tensor, _: None) -> Tensor:
    """The layers after the last one in `vision_feature_layer` do not run."""
    encoder = model.vision_tower
    layers = encoder.encoder.layers
    requested = model.config.vision_feature_layer
    depths = [depth % (len(layers) + 1) for depth in ([requested] if isinstance(requested, int) else requested)]
    states = encoder.embeddings(tiles)
    if hasattr(encoder, "pre_layrnorm"):  # CLIP has it, and SigLIP does not
        states = encoder.pre_layrnorm(states)
    outputs = {0: states}
    for depth in range(1, max(depths) + 1):
        states = layers[depth - 1](states, None)
        if depth in depths:
            outputs[depth] = states
    features = torch.cat([outputs[depth] for depth in depths], dim=-1)
    return features[:, 1:] if model.config.vision_feature_select_strategy == "default" else features


def llava_next_project(model: Any, features: list[Tensor], sizes: list[Tensor]) -> Tensor:
    """The model's own unpadding runs on row indices on the host, where it synchronizes nothing."""
    embeddings = torch.cat([by_projector(model, features, None), model.image_newline[None]])
    newline_index = torch.tensor([len(embeddings) - 1])
    row_indices = torch.arange(len(embeddings) - 1).view(-1, features[0].shape[1], 1)
    by_image = row_indices.split([len(tiles) for tiles in features])
    strategy = model.config.vision_feature_select_strategy
    indices = torch.cat(model.pack_image_features(by_image, torch.cat(sizes), strategy, newline_index)[0])
    return embeddings.index_select(0, copy_to_device(indices.flatten(), embeddings.device))


def internvl_encode(model: Any, tiles: Tensor, _: None) -> Tensor:
    with passing_through(model.multi_modal_projector):
        return model.get_image_features(pixel_values=tiles, return_dict=True).pooler_output


def qwen_mergers(model: Any) -> list[Any]:
    """Qwen's projectors lie inside its tower. Qwen3-VL has one more for each DeepStack level."""
    return [model.visual.merger, *getattr(model.visual, "deepstack_merger_list", [])]


def qwen_encode(model: Any, patches: Tensor, grids: Tensor) -> Tensor:
    """Return [patches, levels, hidden_size]."""
    indices = precompute_indices(model.visual, grids, patches.device)
    with passing_through(*qwen_mergers(model)):
        output = model.visual(patches, grid_thw=grids, return_dict=True, **indices)
    levels = [output.pooler_output, *output.get("deepstack_features", [])]
    return torch.stack([level.view(len(patches), -1) for level in levels], dim=1)


def qwen_project(model: Any, features: list[Tensor], _: Any) -> Tensor:
    """Side by side: the embedding, and then what DeepStack adds after each of the first layers."""
    mergers = enumerate(qwen_mergers(model))
    return torch.cat([merger(torch.cat([levels[:, index] for levels in features])) for index, merger in mergers], -1)


def qwen_positions(model: Any, ids: Tensor, grids: Tensor) -> Tensor:
    is_image = (ids == model.config.image_token_id).int()
    return model.get_rope_index(ids[None], mm_token_type_ids=is_image[None], image_grid_thw=grids)[0][:, 0]


IDEFICS3 = Family(idefics3_encode, by_connector, image_options=one_tile)
QWEN = Family(
    qwen_encode, qwen_project, "image_grid_thw", tiled=False, positions=qwen_positions, patch_encoder=patch_qwen_encoder
)
FAMILIES = {
    "idefics3": IDEFICS3,
    "smolvlm": IDEFICS3,
    "llava": Family(llava_encode, by_projector),
    "llava_next": Family(llava_encode, llava_next_project, "image_sizes"),
    "qwen2_vl": QWEN,
    "qwen2_5_vl": QWEN,
    "qwen3_vl": QWEN,
    "gemma3": Family(last_layer, by_projector, bidirectional=True),
    "internvl": Family(internvl_encode, by_projector),
}


def family_of(config: Any) -> Family | None:
    family = FAMILIES.get(config.model_type)
    known = family and config.text_config.model_type in TEXT_MODELS
    return family if known and config.vision_config.model_type.startswith(TOWERS) else None
