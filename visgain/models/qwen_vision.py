"""Qwen-VL's vision encoder on many images at once, with every index computed on the host."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, vision_utils

from visgain.models.flash_attention import compute_flash_attention
from visgain.models.transfer import copy_to_device

FLASH_ATTENTION = "visgain_flash"  # Qwen passes segment offsets only to an implementation with "flash" in its name


def attend_within_images(module: nn.Module, *states: Tensor, **options: Any) -> tuple[Tensor, None]:
    query, key, value = (tensor[0].transpose(0, 1) for tensor in states)
    offsets = options["cu_seq_lens_q"], options["cu_seq_lens_k"]
    max_lengths = options["max_length_q"], options["max_length_k"]
    return compute_flash_attention(query, key, value, offsets, max_lengths, scaling=options["scaling"]), None


AttentionInterface.register(FLASH_ATTENTION, attend_within_images)


class PatchLinear(nn.Conv3d):
    """A convolution whose kernel covers its whole input, as the matrix product that it is."""

    def forward(self, patches: Tensor) -> Tensor:
        return nn.functional.linear(patches.flatten(1), self.weight.flatten(1), self.bias)


def patch_qwen_encoder(encoder: Any, use_flash_attention: bool) -> None:
    encoder.patch_embed.proj.__class__ = PatchLinear
    if use_flash_attention:
        encoder.config._attn_implementation = FLASH_ATTENTION  # the public setter would look for a flash-attn package


def precompute_indices(encoder: Any, grids: Tensor, device: torch.device) -> dict[str, Any]:
    """Return the arguments that `encoder` would otherwise derive from `grids` on the device, synchronizing often."""
    merge_size = encoder.spatial_merge_size
    indices = {"position_ids": vision_utils.get_vision_position_ids(grids, merge_size)}
    offsets = {"seqlen": vision_utils.get_vision_cu_seqlens(grids)}
    if hasattr(encoder, "window_size"):  # Qwen2.5-VL
        indices["window_index"], offsets["window_seqlen"] = vision_utils.get_vision_window_index(
            grids, merge_size, encoder.window_size, encoder.patch_size
        )
    if hasattr(encoder, "pos_embed"):  # Qwen3-VL
        indices["interp_indices"], indices["interp_weights"] = (
            vision_utils.get_vision_interpolation_indices_and_weights(
                grids,
                encoder.num_grid_per_side,
                encoder.interpolation_mode,
                encoder.interpolation_align_corners,
                merge_size,
            )
        )
    arguments: dict[str, Any] = {name: copy_to_device(tensor, device) for name, tensor in indices.items()}
    is_flash = encoder.config._attn_implementation == FLASH_ATTENTION
    for name, tensor in offsets.items():
        arguments[f"cu_{name}s"] = copy_to_device(tensor, device) if is_flash else tensor
        arguments[f"max_{name}"] = int(tensor.diff().max())
    return arguments
