"""Stream the entries of a JSON array or a JSON Lines file.

Both go through Python's own decoder, so they read alike. ijson's would change half of a surrogate pair into another
character, refuse the NaN that Python writes, and take memory by the square of the nesting.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from visgain.errors import BadRecord, VisgainError

BLOCK = 1 << 20
MAX_RECORD_CHARACTERS = 32 << 20
NEXT = re.compile(r"\s*(.?)")


def open_text(path: Path) -> TextIO:
    return path.open(encoding="utf-8-sig")


def read_text(path: Path) -> str:
    try:
        with open_text(path) as file:
            return file.read()
    except UnicodeDecodeError:
        raise VisgainError(f"{path} is not UTF-8 text") from None


def read_entries(path: Path) -> Iterator[Any]:
    """Each entry in order. A broken line of JSON Lines comes as a `BadRecord`, so that it keeps its position."""
    try:
        with open_text(path) as file:
            is_array = file.read(BLOCK).lstrip().startswith("[")  # the suffix is often wrong
            file.seek(0)
            yield from array_entries(file, path) if is_array else line_entries(file, path)
    except UnicodeDecodeError:
        raise VisgainError(f"{path} is not UTF-8 text: save it as UTF-8 JSON or JSON Lines") from None


def line_entries(file: TextIO, path: Path) -> Iterator[Any]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_CHARACTERS), ""), 1):
        if len(line) == MAX_RECORD_CHARACTERS:
            raise VisgainError(f"{path}, line {number}: a record may have {MAX_RECORD_CHARACTERS:,} characters at most")
        if not line.strip():
            continue
        if number == 1 and line.strip() == "{":
            raise VisgainError(f"{path} holds an object over several lines: write a list, or one record on each line")
        yield parse_json(line.rstrip(), f"line {number} of {path}")


def parse_json(text: str | bytes, where: str) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        return BadRecord(f"nested too deeply: {where}")
    except ValueError as error:
        cause = f"{error.msg}, at character {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
        return BadRecord(f"not JSON: {where}: {cause}")


def array_entries(file: TextIO, path: Path) -> Iterator[Any]:
    decoder = json.JSONDecoder()
    text = file.read(BLOCK)
    at, count, lines_dropped, column_dropped = text.index("[") + 1, 0, 0, 0
    while True:
        try:
            start, first = next_character(text, at)
            if first == "]":
                break
            entry, end = decoder.raw_decode(text, start)
            end, separator = next_character(text, end)
            if separator not in (",", "]"):
                raise json.JSONDecodeError("Expecting ',' or ']'", text, end)
        except (ValueError, RecursionError) as error:
            # Perhaps the entry only runs on past what has been read.
            too_long = len(text) - at >= MAX_RECORD_CHARACTERS
            if not too_long and (more := file.read(max(BLOCK, len(text) - at))):
                lines_dropped, column_dropped = line_and_column(text, at, lines_dropped, column_dropped)
                text, at = text[at:] + more, 0
                continue
            line, column = line_and_column(text, getattr(error, "pos", at), lines_dropped, column_dropped)
            limit = f", or a record of more than {MAX_RECORD_CHARACTERS:,} characters" if too_long else ""
            fault = "nested too deeply" if isinstance(error, RecursionError) else getattr(error, "msg", error)
            cause = f"line {line + 1}, column {column + 1}: {fault}{limit}"
            raise VisgainError(f"{path} has broken JSON after {count} whole records: {cause}") from None
        yield entry
        at, count = end + (separator == ","), count + 1
    if (text[start + 1 :] + file.read(BLOCK)).strip():
        raise VisgainError(f"{path} goes on after its list of {count} records has ended: join the lists into one")


def line_and_column(text: str, at: int, line: int, column: int) -> tuple[int, int]:
    """Counted from 0, in a text that starts at the given line and column."""
    breaks = text.count("\n", 0, at)
    return line + breaks, at - text.rfind("\n", 0, at) - 1 if breaks else column + at


def next_character(text: str, at: int) -> tuple[int, str]:
    found = NEXT.match(text, at)
    assert found
    return found.start(1), found[1]
