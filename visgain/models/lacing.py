"""What LACING adds to a model: dual attention, and a learned soft image. Both are saved with its checkpoint."""

import json
from pathlib import Path

import safetensors.torch
import torch
from transformers.utils import cached_file

from visgain.data.blur import grey_image
from visgain.errors import VisgainError
from visgain.models.views import encode_views, prepare_view
from visgain.models.vlm import Vlm
from visgain.settings import ModelSettings
from visgain.storage import FORMAT, write_json

SOFT_IMAGE = "soft_image.safetensors"
# transformers refuses an attention that it does not know. With its own, these weights would give wrong answers.
DUAL_ATTENTION = "dual_attention_that_needs_visgain"
SQUARE = 448, 448


def needs_dual_attention(config: object) -> bool:
    return getattr(config, "_attn_implementation", None) == DUAL_ATTENTION


def switch_on_dual_attention(vlm: Vlm) -> None:
    vlm.need_fast_path("dual attention")
    vlm.dual_attention = True


@torch.no_grad()
def add_soft_image(vlm: Vlm) -> None:
    """With a row for each token of a square image."""
    assert vlm.family
    if vlm.soft_image is None:
        encode_views(vlm, [view := prepare_view(vlm, grey_image(SQUARE))])
        assert view.features is not None
        projected = vlm.family.project(vlm.model.base_model, [view.features], [view.layout])
        spread = vlm.model.get_input_embeddings().embedding_dim ** -0.5
        vlm.model.soft_image = torch.nn.Parameter((spread * torch.randn(projected.shape)).to(projected))


def load_soft_image(vlm: Vlm, settings: ModelSettings) -> None:
    if getattr(vlm.config, "has_soft_image", False):
        try:
            path = cached_file(settings.absolute_name, SOFT_IMAGE, revision=settings.revision)
            vlm.model.soft_image = torch.nn.Parameter(safetensors.torch.load_file(path)["soft_image"].to(vlm.dtype))
        except OSError, safetensors.SafetensorError:
            raise VisgainError(f"the {SOFT_IMAGE} of {settings.name} is missing or damaged") from None


def save_weights(vlm: Vlm, folder: Path) -> None:
    weights = vlm.model.state_dict()
    soft_image = weights.pop("soft_image", None)
    vlm.model.save_pretrained(folder, state_dict=weights)
    if not vlm.dual_attention:
        return
    own = {"attn_implementation": DUAL_ATTENTION, "has_soft_image": soft_image is not None}
    write_json(folder / "config.json", json.loads((folder / "config.json").read_bytes()) | own)
    if soft_image is not None:
        safetensors.torch.save_file({"soft_image": soft_image}, folder / SOFT_IMAGE, {"visgain_format": str(FORMAT)})
