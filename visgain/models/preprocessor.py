"""All of a model but its weights: enough to turn records into its inputs."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pickle import UnpicklingError
from typing import Any

import transformers
from PIL import Image, ImageOps
from transformers import AutoConfig, AutoProcessor

from visgain.data.images import serialize_if_large
from visgain.errors import BadRecord, VisgainError
from visgain.hub import hub_fault
from visgain.models.chat import Chat
from visgain.models.families import Family, family_of
from visgain.models.image_options import build_image_processor, choose_image_options
from visgain.settings import ModelSettings

UNSTATED_CONTEXT = 4096
MAX_PADDED_SIZE = 8192, 8192
NOT_ONLY_WEIGHTS = "its file is damaged, or holds more than weights, which could run code"


@dataclass
class Preprocessor:
    name: str
    config: Any
    processor: Any
    image_options: dict[str, Any]
    chat: Chat
    family: Family | None  # None on the plain path
    max_length: int

    @property
    def call_options(self) -> dict[str, Any]:
        """Some processors call their image processor with defaults of their own, which would undo the user's."""
        held = self.processor.image_processor
        options = {name: value for name, value in self.image_options.items() if getattr(held, name, None) is not None}
        # The layout can't be guessed for an image 1 or 3 pixels high. It is that of the backend's own conversion.
        is_torchvision = getattr(held, "backend", None) == "torchvision"
        return {**options, "input_data_format": "channels_first" if is_torchvision else "channels_last"}

    def process(self, text: str, images: list[Image.Image], add_special_tokens: bool) -> Any:
        image_processor = self.processor.image_processor
        if getattr(image_processor, "do_pad", False) and hasattr(image_processor, "pad_to_square"):
            images = list(map(reduce_for_padding, images))
        options = {"images": [images], "images_kwargs": self.call_options} if images else {}
        try:
            with serialize_if_large(sum(image.width * image.height for image in images)):
                return self.processor(
                    text=[text], add_special_tokens=add_special_tokens, return_tensors="pt", **options
                )
        except (ValueError, RuntimeError) as error:  # Pillow's and torchvision's, for a side that shrinks to nothing
            sizes = ", ".join(f"{image.width} x {image.height}" for image in images)
            raise BadRecord(f"the model's processor refuses the image: {sizes}: {error}") from None


def reduce_for_padding(image: Image.Image) -> Image.Image:
    """Padding a long strip to a square at full size would take gigabytes."""
    return ImageOps.contain(image, MAX_PADDED_SIZE) if max(image.size) > MAX_PADDED_SIZE[0] else image


def load_preprocessor(settings: ModelSettings) -> Preprocessor:
    transformers.logging.disable_progress_bar()
    config = from_pretrained(AutoConfig, settings)
    if config.is_encoder_decoder:
        raise VisgainError(f"{settings.name} is an encoder-decoder model, and visgain needs a decoder-only chat model")
    processor = from_pretrained(AutoProcessor, settings)
    if not hasattr(processor, "image_processor"):
        raise VisgainError(f"{settings.name} takes no images: name an image-text-to-text model")
    options = choose_image_options(settings, config, processor.image_processor)
    processor.image_processor = build_image_processor(config, processor.image_processor, options)
    context = getattr(config.get_text_config(), "max_position_embeddings", None)
    max_length = min(filter(None, [settings.max_length, context]), default=UNSTATED_CONTEXT)
    chat = Chat(processor, settings.template, getattr(config, "image_token_id", None))
    return Preprocessor(settings.name, config, processor, options, chat, family_of(config), max_length)


def from_pretrained(loader: Any, settings: ModelSettings, **options: Any) -> Any:
    with loading(settings):
        return loader.from_pretrained(
            settings.absolute_name, revision=settings.revision, trust_remote_code=settings.trust_remote_code, **options
        )


@contextmanager
def loading(settings: ModelSettings) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, ImportError, UnpicklingError) as error:
        cause = NOT_ONLY_WEIGHTS if isinstance(error, UnpicklingError) else hub_fault(error)
        if "trust_remote_code" in str(error):
            cause = "it runs code of its own. Read that code, and then set model.trust_remote_code to true"
        raise VisgainError(f"can't load the model {settings.name!r}, as a folder or from the hub: {cause}") from None
