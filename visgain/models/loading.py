"""Load a vision-language model, on the fast path where that gives what the plain one does."""

import json
import sys
from typing import Any

import torch
import transformers
from transformers import AutoModelForImageTextToText

from visgain.errors import VisgainError
from visgain.loops import map_ahead
from visgain.models.cpu import tune_for_cpu
from visgain.models.decoder import PACKED_ATTENTION
from visgain.models.device_resize import DeviceResizer
from visgain.models.flash_attention import supports_flash_attention
from visgain.models.float8 import check_float8_support
from visgain.models.image_options import TRAINED_OPTIONS
from visgain.models.lacing import load_soft_image, needs_dual_attention
from visgain.models.preprocessor import from_pretrained, load_preprocessor
from visgain.models.trial import fast_path_fault
from visgain.models.vlm import Vlm
from visgain.settings import ModelSettings
from visgain.storage import cache_folder, code_fingerprint, digest, fingerprint, write_json

DEVICE_RESIZE_TARGETS = {("cuda", torch.bfloat16)}  # float32 keeps exactly the processor's pixels


def load_vlm(settings: ModelSettings) -> Vlm:
    vlm = load_stock(settings)
    if vlm.family is None:
        return on_plain_path(vlm, f"there is no fast one for this '{vlm.config.model_type}' model")
    key = fingerprint(vlm.fingerprint, vlm.device.type, torch.__version__, transformers.__version__)
    marker = cache_folder() / "verdicts" / key  # only a success is saved, since a device's error may be transient
    if marker.exists():
        speed_up(vlm)
    elif fault := fast_path_fault(vlm, speed_up):
        del vlm  # it has been changed for the fast path, and two might not fit
        return on_plain_path(load_stock(settings), fault)
    else:
        write_json(marker, {"model": vlm.name})
    return vlm


def on_plain_path(vlm: Vlm, reason: str) -> Vlm:
    print(f"note: {vlm.name} takes the plain path, one record at a time: {reason}", file=sys.stderr)
    vlm.family = None
    if vlm.dual_attention:
        vlm.need_fast_path("dual attention")
    return vlm


def speed_up(vlm: Vlm) -> None:
    assert vlm.family
    vlm.language_model.set_attn_implementation(PACKED_ATTENTION)
    head_dim = vlm.language_model.layers[0].self_attn.head_dim
    vlm.has_flash_attention = supports_flash_attention(vlm.device, vlm.dtype, head_dim)
    if (vlm.device.type, vlm.dtype) in DEVICE_RESIZE_TARGETS:
        vlm.resizer = DeviceResizer.from_preprocessor(vlm, vlm.device)
    if vlm.family.patch_encoder:
        vlm.family.patch_encoder(vlm.tower, vlm.has_flash_attention)
    if vlm.device.type == "cpu" and vlm.dtype == torch.float32:
        tune_for_cpu(vlm.model, vlm.tower)


def load_stock(settings: ModelSettings) -> Vlm:
    device, dtype = pick_device(settings)
    if device.type == "cuda":
        torch.backends.cuda.enable_cudnn_sdp(False)  # the default on Hopper, where it builds a plan for each new shape
    preprocessor = load_preprocessor(settings)
    is_dual = needs_dual_attention(preprocessor.config)
    attention = {"attn_implementation": "sdpa"} if is_dual else {}
    model = load_weights(AutoModelForImageTextToText, settings, dtype=dtype, **attention)
    vlm = Vlm(**vars(preprocessor), model=model, device=device, dtype=dtype, dual_attention=is_dual)
    load_soft_image(vlm, settings)
    vlm.vision_fingerprint, vlm.fingerprint = fingerprints(vlm)
    model.to(device).eval().requires_grad_(False)
    return vlm


def load_weights(loader: Any, settings: ModelSettings, **options: Any) -> Any:
    model, loading = from_pretrained(loader, settings, weights_only=True, output_loading_info=True, **options)
    if missing := sorted(loading["missing_keys"]):  # transformers would go on with random weights
        raise VisgainError(f"{settings.name} lacks {len(missing)} weights, such as {missing[0]}")
    return model


def fingerprints(vlm: Vlm) -> tuple[str, str]:
    weights, frozen = weight_digests(vlm.model), vlm.frozen_weights()
    vision = fingerprint(
        {name: weights[name] for name, weight in vlm.model.named_parameters() if weight in frozen},
        architecture(json.loads(vlm.config.to_json_string(use_diff=False))),
        vlm.processor.to_dict(),
        # A checkpoint holds its options itself, but for those that its processor overrides.
        {name: vlm.call_options.get(name) for name in getattr(vlm.processor, "images_kwargs", {})},
        type(vlm.processor.image_processor).__name__,
        vlm.chat.fingerprint,
        code_fingerprint("models/*.py", "data/images.py"),
    )
    return vision, fingerprint(vision, weights, vlm.processor.chat_template, vlm.max_length, vlm.dual_attention)


def pick_device(settings: ModelSettings) -> tuple[torch.device, torch.dtype]:
    automatic = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(automatic if settings.device == "auto" else settings.device)
    if device.type == "cuda" and not torch.cuda.is_available():
        raise VisgainError("the device cuda was asked for, and this torch sees no GPU")
    if settings.dtype == "float8":  # scoring quantizes the layers itself
        check_float8_support(device)
        return device, torch.bfloat16
    if settings.dtype != "auto":
        return device, getattr(torch, settings.dtype)
    has_bfloat16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return device, torch.bfloat16 if has_bfloat16 else torch.float32


def architecture(config: Any) -> Any:
    """A config without what changes when the same model is trained, saved or moved."""
    if not isinstance(config, dict):
        return config
    passing = ("_name_or_path", "architectures", "dtype", "has_soft_image", "transformers_version", "use_cache")
    return {key: architecture(value) for key, value in config.items() if key not in (*passing, TRAINED_OPTIONS)}


def weight_digests(model: torch.nn.Module) -> dict[str, str]:
    """By content: a hub id or a folder can hold other weights tomorrow."""
    weights = model.state_dict()
    hashes = map_ahead(lambda tensor: digest(tensor.flatten().view(torch.uint8).numpy().data), weights.values())
    return dict(zip(weights, hashes, strict=True))
