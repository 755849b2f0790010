"""Failures that users can act on."""

import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path

FREE_SPACE = (
    "The disk is full. Free some space, or move the output or the cache (VISGAIN_CACHE), and run the same command "
    "again: work that was saved is not done twice."
)
REMEDIES = {
    "No space left on device": FREE_SPACE,
    "Disk quota exceeded": FREE_SPACE,
    "CUDA out of memory": "The model itself does not fit on the GPU. End other work on it, or use a larger one.",
    "Read-only file system": "Choose a folder that you can write to, for the output and for VISGAIN_CACHE.",
}


class VisgainError(Exception):
    """The message names the cause, and the remedy where there is one."""


class BadRecord(VisgainError):
    """One record can't be used. A run lists it in rejected.parquet and goes on."""


class Damaged(VisgainError):
    """A stored file is not as it was written."""


class OutputConflict(VisgainError):
    """An output path holds something that must not be replaced."""


class OutOfMemory(VisgainError):
    """A device's memory. A smaller batch may still fit."""


class NotGraded(VisgainError):
    """Answers lack labels or a judge. They are still saved, and shown without a score."""


def some_of(names: Iterable[object], most: int = 8) -> str:
    listed = [str(name)[:60] for name in islice(names, most + 1)]
    return ", ".join(listed[:most]) + (", ..." if len(listed) > most else "")


def reachable(path: Path) -> Path:
    """Raises where `exists` and `is_file` would only say no, as in a folder that this user may not open."""
    with suppress(FileNotFoundError, NotADirectoryError):
        path.stat()
    return path


def causes(error: BaseException) -> list[BaseException]:
    """The error, and each one behind it."""
    chain = [error]
    while cause := chain[-1].__cause__ or chain[-1].__context__:
        chain.append(cause)
    return chain


def one_line(error: BaseException | str, most: int = 400) -> str:
    """Another library's message, to quote in one of ours."""
    return " ".join(without_secrets(str(error)).split())[:most]


def without_secrets(text: str) -> str:
    """Remove the user, the password and the query, which may be a signature, from each URL in `text`."""
    text = re.sub(r"(?<=\w:/)(/?)\S*@", r"\1", text)  # with one slash too, as Path leaves it
    return re.sub(r"(?<=\w:/)([^\s?]*)\?\S+|(?<=\S)\?[\w.%-]+=\S+", r"\1", text)


def escape_control_characters(text: str) -> str:
    """Names from a data file must not control the terminal. Line breaks and tabs stay."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: f"\\x{ord(match[0]):02x}", text)


@contextmanager
def exit_on_error() -> Iterator[None]:
    """End the process with the message alone: a traceback helps nobody with a missing file or a full disk."""
    try:
        yield
    except KeyboardInterrupt:
        print("stopped", file=sys.stderr)
        sys.exit(130)
    except Exception as error:
        # By its words, since the libraries that are written in Rust and C raise errors of their own kinds.
        remedy = next((remedy for words, remedy in REMEDIES.items() if words in str(error)), None)
        if not remedy and not isinstance(error, VisgainError | OSError):
            raise
        sys.exit(escape_control_characters(without_secrets(f"error: {error}")) + (f"\n{remedy}" if remedy else ""))
