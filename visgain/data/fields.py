"""Reject a record whose image, or whose instructions about the loss, would otherwise be ignored."""

import math
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from visgain.errors import BadRecord

IMAGE_FIELD = re.compile(r"(?<![a-z])(image|img|photo|picture|screenshot)(s|path|file|name|url|id)*(?![a-z])")
IMAGE_VALUE = re.compile(
    r"data:image/|[^\n]{1,1000}\.(jpe?g|png|gif|webp|bmp|tiff?|avif|heic|ppm|jxl|svg|dcm)(\?\S*)?$", re.IGNORECASE
)
TEXT_FIELDS = {
    "visgain_text",
    "value",
    "content",
    "text",
    "user",
    "assistant",
    "system",
    "system_prompt",
    "prompt",
    "completion",
}
PATH_TAG = re.compile(r"<(img|image)>[^<>\n]{1,1000}</\1>", re.IGNORECASE)  # as in Qwen-VL's data
MODEL_MARKER = re.compile(
    r"(?!<img>)<\|?(image|img)([-_ ]?(\d+|here|pad|placeholder|context|token))?\|?>"
    r"|<\|vision_start\|>|<start_of_image>|\[IMG\]",
    re.IGNORECASE,
)
DOCUMENT_IMAGE = re.compile(
    r"<img>|<img\s[^<>]{0,1000}src=[^<>]{0,1000}|!\[[^\]\n]{0,200}\]\([^)\s]{1,1000}\)", re.IGNORECASE
)
SOURCE_CODE = re.compile(r"`|</(?!img)\w+>")  # a text-only question may quote HTML or Markdown
BOX_PLACEHOLDER = re.compile("<bbox>|<ref-object>")  # which ms-swift fills from `objects`
REMEDY = "name the image in 'image', and mark its position with <image>"
PREFERENCE_FIELDS = "chosen", "rejected", "rejected_response", "rejected_messages"
LOSS_FIELDS = "loss", "train", "weight", "loss_scale", "loss_weight", "loss_mask"
UNIT_WEIGHTS = {"1", "1.0", "true"}
REASONING_FIELDS = "reasoning_content", "reasoning", "thinking"


def is_nan(value: Any) -> bool:
    return isinstance(value, float) and math.isnan(value)


def is_filled(value: Any) -> bool:
    """A table has every column in every row, with null, NaN or an empty value where a record has none."""
    if isinstance(value, dict | list):
        return any(map(is_filled, value.values() if isinstance(value, dict) else value))
    return bool(value) and not is_nan(value)


def check_record_fields(entry: dict[str, Any], texts: list[str]) -> None:
    for name, value in entry.items():
        if name in PREFERENCE_FIELDS and isinstance(value, str | list | dict) and is_filled(value):
            raise BadRecord(f"preference data is not supported: the record has '{name}'")
        if name in ("label", "kto_tag", "train") and str(value).lower() == "false":
            raise BadRecord(f"an answer is not meant for training: the record's '{name}' is false")
        if name in ("tools", "functions") and is_filled(value) and value != "[]":
            raise BadRecord(f"tool calls are not supported: the record has '{name}'")
        if name in ("reasoning_content", "thinking") and isinstance(value, str) and value.strip():
            raise BadRecord(f"reasoning outside a turn: move the record's '{name}' into its answer")
        if name == "objects" and is_filled(value) and any(map(BOX_PLACEHOLDER.search, texts)):
            raise BadRecord("box placeholders are not supported: write the values of 'objects' into the text")
    for text in texts:
        if "</" in text and (tag := PATH_TAG.search(text)):
            raise BadRecord(f"unknown image reference: the tag <{tag[1]}> in the text: {REMEDY}")


def check_loss_fields(fields: dict[str, Any], is_answer: bool, number: int) -> None:
    """`fields` is a turn or a content part. visgain puts a weight of 1 on answers, and none on the rest."""
    for name, value in fields.items():
        if name not in LOSS_FIELDS or value in (None, "", []) or is_nan(value):
            continue
        weights = {str(weight).lower() for weight in (value if isinstance(value, list) else [value])}
        if is_answer and weights <= {"0", "0.0", "false"}:
            raise BadRecord(f"an answer is not meant for training: '{name}' in turn {number}")
        # Tools apply a weight to answers alone, but honour a flag on any turn.
        is_trained_question = name in ("loss", "train") and not weights.isdisjoint(UNIT_WEIGHTS)
        if (not weights <= UNIT_WEIGHTS) if is_answer else is_trained_question:
            raise BadRecord(f"loss weights are not supported: '{name}' in turn {number}")
    if is_filled(fields.get("train_detail")):
        raise BadRecord(f"loss weights are not supported: 'train_detail' in turn {number}")


def check_text_only(entry: dict[str, Any], questions: list[str]) -> None:
    """For a record in which no image was found."""
    if name := next(find_image_fields(entry, ""), None):
        raise BadRecord(f"unknown image reference: the field {name[:80]!r}: name the image in 'image'")
    for text in questions:
        if match := MODEL_MARKER.search(text) or (not SOURCE_CODE.search(text) and DOCUMENT_IMAGE.search(text)):
            kind = re.split(r"[\s(]", match[0])[0] if match.re is DOCUMENT_IMAGE else match[0]
            raise BadRecord(f"unknown image reference: {kind[:40]!r} in the text: {REMEDY}")


@lru_cache(1024)
def is_image_field(name: str) -> bool:
    return bool(IMAGE_FIELD.search(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()))


def find_image_fields(value: Any, name: str) -> Iterator[str]:
    """Yield the name of each field that has an image's name or value."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from [key] if is_image_field(key) and is_filled(item) else find_image_fields(item, key)
    elif isinstance(value, list):
        for item in value:
            yield from find_image_fields(item, name)
    elif isinstance(value, bytes) or (isinstance(value, str) and name not in TEXT_FIELDS and IMAGE_VALUE.match(value)):
        yield name
