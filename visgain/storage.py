"""Fingerprints, the cache folder, and writes that leave the old file or the new one but never half of either."""

import hashlib
import json
import os
import shutil
import stat
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path

import platformdirs

PACKAGE = Path(__file__).parent
FORMAT = 1  # of every file that visgain stores
RESERVED_BYTES = 5 << 30


def digest(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()[:32]  # 128 bits; MLflow takes no digest longer than 36 characters


def fingerprint(*parts: object) -> str:
    return digest(json.dumps(parts, sort_keys=True, default=str).encode())


def code_fingerprint(*patterns: str) -> str:
    """Saved work is keyed by the code that made it, so that no edit or upgrade meets results of the old code."""
    return digest(b"".join(path.read_bytes() for pattern in patterns for path in sorted(PACKAGE.glob(pattern))))


def cache_folder() -> Path:
    return Path(os.environ.get("VISGAIN_CACHE") or platformdirs.user_cache_dir("visgain")).expanduser()


def spare_bytes(folder: Path) -> int:
    """Room for what can be made again, which never takes the last of a disk."""
    return shutil.disk_usage(folder).free - RESERVED_BYTES


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def tree_bytes(folder: Path) -> int:
    total = 0
    for path in folder.rglob("*"):
        with suppress(FileNotFoundError):  # a running job's
            status = path.stat()
            total += status.st_size * stat.S_ISREG(status.st_mode)
    return total


def draft_of(target: Path) -> Path:
    return target.with_name(f".{target.name}.{uuid.uuid4().hex}.tmp")


def remove_drafts(folder: Path, of: str = "*") -> None:
    """Those that a kill has left, of the names that match. Nothing may be writing them."""
    for path in folder.glob(f".*.{'[0-9a-f]' * 32}.tmp"):
        if fnmatchcase(path.name[1:].rsplit(".", 2)[0], of):
            remove(path)


def move_over(source: Path, target: Path) -> None:
    """A folder is moved aside first, since a kill during its removal would leave half of it under its name."""
    old = draft_of(target)
    if target.is_dir():
        target.rename(old)
    source.replace(target)
    remove(old)


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """A path at which to make a file or folder. It takes the target's place once the block has succeeded."""
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = draft_of(target)
    try:
        yield draft
        move_over(draft, target)
    finally:
        remove(draft)


def write_json(path: Path, value: object) -> None:
    with replacing(path) as draft:
        draft.write_text(json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n", encoding="utf-8")


def write_json_lines(path: Path, rows: Iterable[object]) -> None:
    with replacing(path) as draft, draft.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
