"""FP8 linear layers for scoring, through torchao."""

from importlib.util import find_spec

import torch

from visgain.errors import VisgainError
from visgain.models.vlm import Vlm

MIN_CAPABILITY = 8, 9


def check_float8_support(device: torch.device) -> None:
    if not find_spec("torchao"):
        raise VisgainError(
            'model.dtype float8 needs torchao: install visgain with the extra, as in pip install ".[fp8]"'
        )
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < MIN_CAPABILITY:
        raise VisgainError(
            "model.dtype float8 needs a GPU of compute capability 8.9 or more, such as an L40 or an H100"
        )


def quantize_decoder(vlm: Vlm) -> None:
    """With a scale for each token and each output channel. The vision encoder and the head stay in bfloat16."""
    vlm.need_fast_path("model.dtype float8")
    from torchao.quantization import Float8DynamicActivationFloat8WeightConfig, PerRow, quantize_

    config = Float8DynamicActivationFloat8WeightConfig(granularity=PerRow(), set_inductor_config=False)
    quantize_(vlm.language_model.layers, config)
