"""The ways in which tools lay a conversation out, each read as roles, texts with markers, and images."""

import json
from dataclasses import dataclass
from typing import Any

from visgain.data.fields import IMAGE_VALUE, REASONING_FIELDS, check_loss_fields, find_image_fields, is_filled, is_nan
from visgain.errors import BadRecord, some_of

MARKER = "<image>"
IMAGE_PARTS = ("image", "image_url", "input_image")
CONVERSATION_KEYS = ("conversations", "messages", "visgain_messages", "conversation", "texts", "completion")
IMAGE_KEYS = ("image", "images", "image_path", "image_paths", "image_file", "img", "imgs")
ANSWER_ROLES = ("assistant", "gpt", "model")
TEXT_PARTS = ("text", "input_text", "output_text")

Picture = str | bytes  # a path, a URL, or the file itself


@dataclass
class Message:
    role: str
    text: str
    images: list[Picture | None]  # those of its content parts; None where a part only holds the place


def read_messages(entry: dict[str, Any]) -> list[Message]:
    messages = [read_message(turn, number) for number, turn in enumerate(raw_turns(entry), 1)]
    system = entry.get("system") or entry.get("system_prompt")
    if system and messages[0].role != "system":
        messages.insert(0, read_message({"role": "system", "content": system}, 0))
    return messages


def raw_turns(entry: dict[str, Any]) -> list[Any]:
    # A table has every column in every row, so a key counts only where it holds something.
    keys = [key for key in CONVERSATION_KEYS if entry.get(key)]
    if not keys:
        raise BadRecord(f"no conversation: expected 'conversations' or 'messages', among {some_of(entry)}")
    turns = entry[keys[0]]
    if keys[0] == "completion":
        return prompt_and_completion(entry.get("prompt"), turns)
    try:
        turns = json.loads(turns) if isinstance(turns, str) else turns
        if isinstance(turns, dict) and all(isinstance(column, list) for column in turns.values()):
            turns = [dict(zip(turns, cells, strict=True)) for cells in zip(*turns.values(), strict=True)]
    except ValueError:
        turns = None
    if not isinstance(turns, list) or not turns:
        raise BadRecord(f"no conversation: '{keys[0]}' is not a list of turns")
    return [turn for item in turns for turn in split_exchange(item)]


def prompt_and_completion(prompt: Any, completion: Any) -> list[Any]:
    turns = prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}]
    if any(isinstance(turn, dict) and str(turn.get("role")).lower() == "assistant" for turn in turns):
        raise BadRecord("an answer is not meant for training: the prompt holds one")
    return turns + (completion if isinstance(completion, list) else [{"role": "assistant", "content": completion}])


def split_exchange(item: Any) -> list[Any]:
    """The Cauldron and FineVision hold a question and its answer in one object."""
    if isinstance(item, dict) and {"user", "assistant"} <= item.keys():
        fields = {key: value for key, value in item.items() if key not in ("user", "assistant", "from")}
        return [{"role": "user", "content": item["user"]}, fields | {"role": "assistant", "content": item["assistant"]}]
    return [item]


def read_message(turn: Any, number: int) -> Message:
    fields = turn if isinstance(turn, dict) else {}
    role, content = ("from", "value") if fields.get("from") else ("role", "content")
    if not isinstance(fields.get(role), str) or content not in fields:
        raise BadRecord(f"bad turn: turn {number} needs 'from' and 'value', or 'role' and 'content'")
    if fields.get("tool_calls") or fields.get("function_call"):
        raise BadRecord(f"tool calls are not supported: turn {number}")
    name = fields[role].strip().lower()
    if len(fields) == 2 and isinstance(fields[content], str):
        return Message(name, fields[content], [])
    parts = fields[content] if isinstance(fields[content], list) else [fields[content]]
    for own_fields in (fields, *(part for part in parts if isinstance(part, dict))):
        check_loss_fields(own_fields, name in ANSWER_ROLES, number)
    parts = [*({"type": "image", "image": image} for image in read_turn_images(fields, number)), *parts]
    images = [part_image(part) for part in parts if is_image_part(part)]
    texts = [None if is_image_part(part) else part_text(part, number) for part in parts]
    # Converted data often has both an image part and its marker in the text.
    marked = sum(text.count(MARKER) for text in texts if text) == len(images)
    text = "".join(("" if marked else MARKER) if text is None else text for text in texts)
    return Message(name, prepend_reasoning(fields, text, number) if name in ANSWER_ROLES else text, images)


def read_turn_images(turn: dict[str, Any], number: int) -> list[Picture]:
    """GLM-4V and Ollama keep a turn's images beside its content."""
    images = listed_images(turn)
    other_fields = {key: value for key, value in turn.items() if key not in ("content", "value")}
    if not images and (name := next(find_image_fields(other_fields, ""), None)):
        raise BadRecord(f"unknown image reference: the field {name[:80]!r} in turn {number}: name the image in 'image'")
    return images


def prepend_reasoning(turn: dict[str, Any], answer: str, number: int) -> str:
    """Write a reasoning field inline, as Qwen's and DeepSeek's templates do."""
    reasoning = next(filter(is_filled, map(turn.get, REASONING_FIELDS)), None)
    if reasoning is None or isinstance(reasoning, bool) or not answer.strip():
        return answer
    if not isinstance(reasoning, str) or "</think>" in answer:
        raise BadRecord(f"bad turn: the reasoning of turn {number} is not text, or is given twice")
    return f"<think>\n{reasoning.strip()}\n</think>\n\n{answer.strip()}"


def is_image_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in IMAGE_PARTS


def part_text(part: Any, number: int) -> str:
    if isinstance(part, dict):
        if part.get("type") not in TEXT_PARTS:
            raise BadRecord(f"unsupported content: a part of type {str(part.get('type'))[:40]!r} in turn {number}")
        part = part.get("text")
    if type(part) is int:  # a count that was saved as a number
        return str(part)
    if not isinstance(part, str):
        raise BadRecord(f"bad turn: the value of turn {number} is not text")
    return part


def part_image(part: dict[str, Any]) -> Picture | None:
    value = next(filter(None, map(part.get, ("image", "image_url", "url", "path"))), None)
    return picture(value) if value else None


def listed_images(entry: dict[str, Any]) -> list[Picture]:
    for kind in ("video", "audio"):
        if entry.get(kind) or entry.get(f"{kind}s"):
            raise BadRecord(f"{kind} is not supported")
    value = next((entry[key] for key in IMAGE_KEYS if entry.get(key) and not is_nan(entry[key])), None)
    if value is None:  # an imagefolder's metadata
        value = entry["file_name"] if IMAGE_VALUE.match(str(entry.get("file_name"))) else []
    return [picture(item) for item in (value if isinstance(value, list) else [value])]


def picture(value: Any) -> Picture:
    if isinstance(value, dict):
        value = value.get("bytes") or value.get("path") or value.get("url")
    if not isinstance(value, str | bytes) or not value:
        raise BadRecord("bad image field: expected a path, a URL or bytes, or a list of them")
    return value
