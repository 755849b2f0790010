"""Read checkpoints in the layout of LLaVA's own code, which ShareGPT4V shares. transformers loads neither."""

import json
import re
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import LlamaConfig, PreTrainedConfig
from transformers.modeling_utils import load_state_dict
from transformers.utils import cached_file

from visgain.errors import VisgainError
from visgain.models.preprocessor import NOT_ONLY_WEIGHTS, loading
from visgain.settings import ModelSettings

LLAMA_INSIDE = ("llava", "llava_llama", "share4v")
WEIGHT_FILES = ("mm_projector.bin", "model.safetensors", "pytorch_model.bin")
PROJECTOR = re.compile(r"(?:.*\.)?mm_projector\.(.+)")
NAMES = {f"{2 * n}.{kind}": f"linear_{n + 1}.{kind}" for n in range(2) for kind in ("weight", "bias")}


def language_options(model: ModelSettings) -> dict[str, Any]:
    """With which to load the Llama inside such a checkpoint. Empty for an ordinary language model."""
    with loading(model):
        values = PreTrainedConfig.get_config_dict(model.absolute_name, revision=model.revision)[0]
    if values.get("model_type") not in LLAMA_INSIDE or "text_config" in values:
        return {}
    own = {name: value for name, value in values.items() if name not in ("model_type", "architectures")}
    return {"config": LlamaConfig(**own)}


def read_projector(model: ModelSettings) -> dict[str, Tensor]:
    """Under the names that transformers has for its weights."""
    with loading(model):
        paths = projector_files(model)
    try:
        files = [load_state_dict(path, weights_only=True) for path in paths]
    except Exception:  # a file that is cut short gives one of many kinds
        raise VisgainError(f"can't read the projector of {model.name}: {NOT_ONLY_WEIGHTS}") from None
    found = {match[1]: weight for file in files for name, weight in file.items() if (match := PROJECTOR.match(name))}
    if found.keys() != NAMES.keys():
        has = f"its projector has {', '.join(found)}" if found else f"it needs {WEIGHT_FILES[0]}, or whole weights"
        raise VisgainError(f"{model.name} holds no two-layer projector in LLaVA's layout: {has}")
    return {NAMES[name]: weight for name, weight in found.items()}


def projector_files(model: ModelSettings) -> list[Path]:
    """Of a checkpoint in several files, only those that hold the projector are fetched."""
    if (path := Path(model.name).expanduser()).is_file():
        return [path]

    def fetched(name: str) -> Path | None:
        found = cached_file(
            model.absolute_name, name, revision=model.revision, _raise_exceptions_for_missing_entries=False
        )
        return Path(found) if found else None

    for name in WEIGHT_FILES:
        if whole := fetched(name):
            return [whole]
        if index := fetched(f"{name}.index.json"):
            places = json.loads(index.read_bytes())["weight_map"]
            return list(filter(None, map(fetched, {file for key, file in places.items() if PROJECTOR.match(key)})))
    return []
