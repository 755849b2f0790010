"""Choose a model's image options, and build the image processor that applies them."""

import re
from pathlib import Path
from typing import Any

import transformers

from visgain.errors import VisgainError
from visgain.models.families import family_of
from visgain.run import TRAINING_LOG
from visgain.settings import ModelSettings

# In a trained model's config, since some processors override the options that their image processor has saved.
TRAINED_OPTIONS = "visgain_image_options"
LLAVA_1_5 = re.compile(r"llava-1\.5-\d+b-hf$|vicuna-\d+b-v1\.5$")


def choose_image_options(settings: ModelSettings, config: Any, image_processor: Any) -> dict[str, Any]:
    """Return the options that the model was trained with, updated by `settings.image_options`."""
    if (trained_options := getattr(config, TRAINED_OPTIONS, None)) is not None:
        return trained_options | (settings.image_options or {})
    options = settings.image_options
    if options is None:
        options = family.image_options(config) if (family := family_of(config)) else {}
    return {"do_pad": True} | options if is_published_llava_1_5(settings, config, image_processor) else options


def is_published_llava_1_5(settings: ModelSettings, config: Any, image_processor: Any) -> bool:
    """It was trained on images padded to a square, but is published with CLIP's processor, which crops."""
    names = settings.name.rstrip("/"), config.get_text_config().name_or_path
    is_fine_tuned = Path(settings.absolute_name, TRAINING_LOG).exists()
    return is_llava_with_clip(config, image_processor) and any(map(LLAVA_1_5.search, names)) and not is_fine_tuned


def is_llava_with_clip(config: Any, image_processor: Any) -> bool:
    return "llava" in config.model_type and type(image_processor).__name__.startswith("CLIPImageProcessor")


def build_image_processor(config: Any, image_processor: Any, options: dict[str, Any]) -> Any:
    """On the Pillow backend where there is one. Torchvision resizes differently from the models' own recipes."""
    values = image_processor.to_dict()
    known = {*values, *dir(image_processor), *getattr(image_processor.valid_kwargs, "__annotations__", ())}
    if unknown := [name for name in options if name not in known]:
        raise VisgainError(f"model.image_options: the image processor has no option {unknown[0]!r}")
    processor_class = type(image_processor)
    if options.get("do_pad") and is_llava_with_clip(config, image_processor):  # CLIP's pads after it has cropped
        processor_class = transformers.LlavaImageProcessorPil
    elif processor_class.__module__.startswith("transformers."):
        processor_class = getattr(transformers, f"{processor_class.__name__}Pil", processor_class)
    return processor_class.from_dict(values | options)
