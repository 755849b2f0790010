"""A record as it came, kept as JSON. Images that were inside it are in the shards, and only their keys here."""

import base64
import json
import re
from collections.abc import Callable
from typing import Any

from visgain.data.layouts import Picture
from visgain.errors import BadRecord

STORED = "$visgain_image"
USUAL_BASE64 = re.compile(r"[A-Za-z0-9+/]*={0,2}")
MAX_NESTING = 100
TOO_DEEP = f"nested too deeply: more than {MAX_NESTING} levels"


def original_json(entry: Any, embedded: dict[Picture, str]) -> str:
    """`embedded` gives the key of each image inside the entry."""
    text = json.dumps(without_images(entry, embedded) if embedded else entry, ensure_ascii=False, default=as_text)
    if text.count("[") + text.count("{") > MAX_NESTING and is_too_deep(entry):
        raise BadRecord(TOO_DEEP)
    text.encode()
    return text


def as_text(value: Any) -> str:
    """For the cells of a table that JSON has no type for."""
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


def is_too_deep(entry: Any) -> bool:
    level = [entry]
    for _ in range(MAX_NESTING):
        inner = (item for value in level for item in (value.values() if isinstance(value, dict) else value))
        level = [item for item in inner if isinstance(item, dict | list)]
        if not level:
            return False
    return True


def without_images(value: Any, embedded: dict[Picture, str]) -> Any:
    if isinstance(value, list):
        return [without_images(item, embedded) for item in value]
    if isinstance(value, dict):
        if isinstance(data := value.get("bytes"), bytes) and data in embedded:
            return {STORED: embedded[data]}
        return {name: without_images(item, embedded) for name, item in value.items()}
    if isinstance(value, bytes) and value in embedded:
        return {STORED: embedded[value]}
    if isinstance(value, str) and value in embedded:
        prefix, comma, data = value.partition(",")
        if len(data) % 4 == 0 and USUAL_BASE64.fullmatch(data):  # any other would not come back as it was
            return {STORED: embedded[value], "prefix": prefix + comma}
    return value


def with_images(text: str, read: Callable[[str], bytes], as_file: Callable[[str], str]) -> str:
    """Data URLs go back in. JSON can't hold bytes, so `as_file` writes those out and gives their path."""

    def restored(value: dict[str, Any]) -> Any:
        if STORED not in value:
            return value
        key, prefix = value[STORED], value.get("prefix")
        return prefix + base64.b64encode(read(key)).decode() if prefix else as_file(key)

    return json.dumps(json.loads(text, object_hook=restored), ensure_ascii=False) if STORED in text else text
