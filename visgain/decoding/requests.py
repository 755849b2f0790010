"""A question on its way through the model."""

from dataclasses import dataclass, field

import numpy as np

from visgain.models.views import View


@dataclass
class Request:
    key: str
    text: str  # as the template renders it
    prompt: np.ndarray  # with the image's tokens expanded
    views: list[View]
    limit: int
    written: list[int] = field(default_factory=list)
    shift: int = 0  # from a token's index to its position, which an image with several axes moves less
    contrast: Request | None = None  # the same answer so far, after another prompt or image

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.written)

    @property
    def streams(self) -> list[Request]:
        return [self, self.contrast] if self.contrast else [self]
