"""Fingerprints of files and folders that take a moment, however much they hold."""

import hashlib
import os
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from visgain.loops import map_ahead
from visgain.storage import cache_folder, fingerprint, replacing

# Up to here a folder is known by its contents, so that a copy on another machine is the same folder.
FEW_FILES, FEW_BYTES = 10_000, 2 << 30

Entry = tuple[str, int, int]  # a file's path below the root, its size, and a number that any write changes


def path_fingerprint(
    path: Path, skipped: Collection[Path] = (), by_contents: bool = False, suffixes: tuple[str, ...] = ("",)
) -> str | None:
    """None where there is no such path. Contents are read only when a name, a size or a time has changed."""
    if not path.exists():
        return None
    root = str(path.resolve())
    files = list(list_files(root, set(map(str, skipped)), suffixes)) if path.is_dir() else [entry("", path.stat())]
    listing = fingerprint(files)
    is_small = len(files) <= FEW_FILES and sum(size for _, size, _ in files) <= FEW_BYTES
    if not (by_contents or is_small or path.is_file()):
        return listing
    saved = cache_folder() / "contents" / fingerprint(root, listing)
    if not saved.is_file():
        digests = list(map_ahead(lambda file: (file[0], file_digest(root + file[0])), files))
        with replacing(saved) as draft:
            draft.write_text(fingerprint(digests), encoding="ascii")
    return saved.read_text(encoding="ascii")


def list_files(root: str, skipped: set[str], suffixes: tuple[str, ...]) -> Iterator[Entry]:
    """In a fixed order. It follows links, and passes over what can't be read, as the stages would."""
    waiting, entered = [root], set()
    while waiting:
        folder = waiting.pop()
        if (real := os.path.realpath(folder)) in entered or real in skipped:
            continue
        entered.add(real)
        below, items = folder[len(root) :], []
        with suppress(OSError):
            items = sorted(os.scandir(folder), key=lambda item: item.name)
        for item in items:
            try:
                if item.path in skipped:
                    continue
                if item.is_dir():
                    waiting.append(item.path)
                elif item.is_file() and item.name.lower().endswith(suffixes):
                    yield entry(f"{below}/{item.name}", item.stat())
            except OSError:
                continue


def entry(name: str, status: os.stat_result) -> Entry:
    return name, status.st_size, status.st_ctime_ns ^ (status.st_mtime_ns << 1)  # `cp -p` keeps mtime, but not ctime


def file_digest(path: str) -> str | None:
    with suppress(PermissionError, FileNotFoundError), Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
    return None
