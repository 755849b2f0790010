"""The host's part of scoring: decode, resize and tokenize the records that show the same images."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial

import torch

from visgain.data.blur import blurred_from_png, grey_image
from visgain.data.images import decode_image
from visgain.data.records import Turn
from visgain.errors import BadRecord
from visgain.models.chat import Tokens
from visgain.models.features import Features
from visgain.models.views import View, prepare_for_encoding, prepare_view, tokenize
from visgain.models.vlm import Vlm
from visgain.storage import digest

CACHED_GREY_SIZES = 8


@dataclass
class EncodedImage:
    key: str
    data: bytes
    size: tuple[int, int]
    blurred_png: bytes | None  # None for a grey reference


@dataclass
class ViewPair:
    real: View
    reference: View
    reference_key: str  # equal for references that are equal once processed


@dataclass
class PreprocessedGroup:
    views: list[ViewPair]
    conversations: list[Tokens | str]  # a string is the reason for a rejection


GroupInput = tuple[list[EncodedImage], list[list[Turn]]]


class GroupPreprocessor:
    """Thread-safe, and safe in a forked process."""

    def __init__(self, features: Features) -> None:
        self.features = features
        self.get_grey_reference = lru_cache(CACHED_GREY_SIZES)(partial(prepare_grey_reference, features.vlm))

    def __call__(self, groups: Sequence[GroupInput]) -> list[PreprocessedGroup]:
        return [self.preprocess_group(*group) for group in groups]

    def preprocess_group(self, images: list[EncodedImage], conversations: list[list[Turn]]) -> PreprocessedGroup:
        try:
            views = [self.prepare_views(image) for image in images]
        except BadRecord as error:
            return PreprocessedGroup([], [str(error)] * len(conversations))

        def try_tokenize(turns: list[Turn]) -> Tokens | str:
            try:
                return tokenize(self.features.vlm, turns, [pair.real for pair in views])
            except BadRecord as error:
                return str(error)

        return PreprocessedGroup(views, list(map(try_tokenize, conversations)))

    def prepare_views(self, image: EncodedImage) -> ViewPair:
        vlm = self.features.vlm
        real = self.features.view(image.key, lambda _: decode_image(image.data))
        if image.blurred_png is not None:
            return ViewPair(real, prepare_for_encoding(vlm, blurred_from_png(image.blurred_png, image.size)), image.key)
        # With a resizer, every image becomes one tile, so any size gives the same grey.
        grey, grey_key = self.get_grey_reference((vlm.resizer.tile_size,) * 2 if vlm.resizer else image.size)
        return ViewPair(real, replace(grey), grey_key)  # a copy, since encoding modifies a view


def prepare_grey_reference(vlm: Vlm, size: tuple[int, int]) -> tuple[View, str]:
    """For most models, grey images of any size are equal once processed."""
    view = prepare_view(vlm, grey_image(size)).cast_pixels(vlm.dtype)
    if view.pixels is None:
        return view, str(size)
    pixel_digest = digest(view.pixels.flatten().view(torch.uint8).numpy().data)
    return view, f"{pixel_digest} {digest(view.token_ids.tobytes())} {view.layout.tolist()}"
