"""A loaded vision-language model, and its parts."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from visgain.errors import VisgainError
from visgain.models.device_resize import DeviceResizer
from visgain.models.preprocessor import Preprocessor


@dataclass
class Vlm(Preprocessor):
    model: Any
    device: torch.device
    dtype: torch.dtype
    vision_fingerprint: str = ""  # of all that decides an image's features; training with a frozen tower keeps it
    fingerprint: str = ""  # of all that decides the logits, as loaded
    dual_attention: bool = False  # LACING's
    has_flash_attention: bool = False
    resizer: DeviceResizer | None = None
    is_compiled: bool = False
    gradient_checkpointing: bool = False  # on the fast path

    @property
    def soft_image(self) -> torch.Tensor | None:
        return getattr(self.model, "soft_image", None)

    def need_fast_path(self, what: str) -> None:
        if self.family is None:
            raise VisgainError(f"{what} needs the fast path, which {self.name} does not take")

    @cached_property
    def tower(self) -> Any:
        found = self.model.get_encoder("image")
        return torch.nn.Module() if found is self.model else found  # some models feed patches straight in

    @cached_property
    def language_model(self) -> Any:
        return self.model.get_decoder()

    def frozen_weights(self) -> set[torch.nn.Parameter]:
        """The tower's, less those of a projector that lies inside it."""
        return {weight for name, weight in self.tower.named_parameters() if "merger" not in name}

    @property
    def stop_token_ids(self) -> list[int]:
        """The model's own, and the one with which the template ends an answer."""
        own = self.model.generation_config.eos_token_id
        return sorted({self.chat.stop_token_id, *(own if isinstance(own, list) else [own])} - {None})
