"""Turn one entry into checked turns, with each image marker where the model will see it."""

import re
from dataclasses import dataclass
from typing import Any, TypedDict

from visgain.data.fields import check_record_fields, check_text_only
from visgain.data.layouts import ANSWER_ROLES, MARKER, Message, Picture, listed_images, read_messages
from visgain.errors import BadRecord

MAX_IMAGES = 256
MAX_TEXT_CHARACTERS = 1_000_000  # a tokenizer takes some hundred bytes for each
ROLES = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(ANSWER_ROLES, "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
}


class Turn(TypedDict):
    role: str
    text: str


@dataclass
class Record:
    id: str
    turns: list[Turn]
    images: list[Picture]  # one for each marker, in order


def parse_record(entry: Any) -> Record:
    """A `BadRecord` message starts with the kind of fault; details follow a colon."""
    if isinstance(entry, BadRecord):
        raise entry
    if not isinstance(entry, dict):
        raise BadRecord(f"not a record: expected a JSON object, got {type(entry).__name__}")
    messages = read_messages(entry)
    texts = [message.text for message in messages]
    if (length := sum(map(len, texts))) > MAX_TEXT_CHARACTERS:
        raise BadRecord(f"too long: {length:,} characters, and the limit is {MAX_TEXT_CHARACTERS:,}")
    check_record_fields(entry, texts)
    images = all_images(messages, listed_images(entry))
    turns = place_markers(parse_turns(messages), len(images))
    if not images:
        check_text_only(entry, [turn["text"] for turn in turns if turn["role"] != "assistant"])
    if turns[-1]["role"] == "user":  # a last question with no answer teaches nothing
        turns.pop()
    shown = count_images(turns)
    if images and not shown:
        raise BadRecord("no answer follows the image")
    return Record(record_id(entry), turns, images[:shown])


def count_images(turns: list[Turn]) -> int:
    return sum(turn["text"].count(MARKER) for turn in turns)


def as_messages(turns: list[Turn]) -> list[dict[str, Any]]:
    """As chat templates take them."""
    return [{"role": turn["role"], "content": content_parts(turn["text"])} for turn in turns]


def content_parts(text: str) -> list[dict[str, str]]:
    pieces = [piece for piece in re.split(f"({MARKER})", text) if piece] or [""]
    return [{"type": "image"} if piece == MARKER else {"type": "text", "text": piece} for piece in pieces]


def record_id(entry: Any) -> str:
    value = entry.get("id") if isinstance(entry, dict) else None
    return "" if value is None else str(value).encode(errors="backslashreplace").decode()


def all_images(messages: list[Message], listed: list[Picture]) -> list[Picture]:
    """Content parts either hold the images, or only their places among those that the record lists."""
    parts = [image for message in messages for image in message.images]
    held = [image for image in parts if image]
    if held and (len(held) < len(parts) or listed not in ([], held)):
        raise BadRecord("bad image field: the content parts hold some images, and the record lists others")
    if len(images := held or listed) > MAX_IMAGES:
        raise BadRecord(f"too many images: {len(images)}, and the limit is {MAX_IMAGES}")
    return images


def parse_turns(messages: list[Message]) -> list[Turn]:
    turns = [parse_turn(message, number) for number, message in enumerate(messages, 1)]
    if turns[0] == Turn(role="system", text="") and len(turns) > 1:
        turns.pop(0)
    first = int(turns[0]["role"] == "system")
    for index, turn in enumerate(turns[first:]):
        expected = "assistant" if index % 2 else "user"
        if turn["role"] != expected:
            raise BadRecord(
                f"turns out of order: turn {first + index + 1} is the {turn['role']}'s, not the {expected}'s"
            )
    if len(turns) - first < 2:
        raise BadRecord("no answer")
    return turns


def parse_turn(message: Message, number: int) -> Turn:
    role, value = ROLES.get(message.role), message.text
    if role is None:
        raise BadRecord(f"unknown role: {message.role[:40]!r} in turn {number}")
    if role == "assistant" and not value.strip():
        raise BadRecord(f"empty answer: turn {number}")
    if role != "user" and MARKER in value:
        raise BadRecord(f"image marker outside a question: turn {number}")
    return Turn(role=role, text=value.strip())


def place_markers(turns: list[Turn], images: int) -> list[Turn]:
    markers = count_images(turns)
    if markers and markers != images:
        raise BadRecord(f"markers and images differ: {markers} {MARKER} for {images} images")
    placed = [Turn(role=turn["role"], text=tidy_markers(turn["text"])) for turn in turns]
    if not markers:
        first_question = next(turn for turn in placed if turn["role"] == "user")
        first_question["text"] = MARKER * images + first_question["text"]
    return placed


def tidy_markers(text: str) -> str:
    """The template decides what white space follows an image. A lone marker leads its turn, as LLaVA trains it."""
    if MARKER not in text:
        return text
    if text.count(MARKER) == 1:
        return MARKER + text.replace(MARKER, "").strip()
    leading = re.match(rf"(?:{MARKER}\s*)*", text)
    assert leading
    between = text[leading.end() :].split(MARKER)
    return MARKER * leading[0].count(MARKER) + MARKER.join(piece.strip("\r\n") for piece in between)
