"""The entries of the cache: holding one while it is in use, listing them and pruning them."""

import re
import time
import uuid
import weakref
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self, get_args

from visgain.errors import VisgainError
from visgain.locks import if_free, lock, unlock
from visgain.settings import CacheKind
from visgain.storage import cache_folder, move_over, remove, remove_drafts, tree_bytes

KINDS = get_args(CacheKind)
COSTLY = ("judge", "runs")  # replies that were paid for, and results that may not have reached their store
KEY = re.compile(r"[0-9a-f]{32}")
DAY = 86400


class Entry:
    """A folder of the cache. Nothing prunes it until it is released, or this object or its process ends."""

    def __init__(self, kind: CacheKind, key: str, about: str = "", alone: bool = False) -> None:
        self.folder = cache_folder() / kind / key
        label = label_of(self.folder)
        self.release = weakref.finalize(self, unlock, lock(label, shared=not alone, wait=True))
        label.write_text(about + "\n", encoding="utf-8", errors="replace")  # its time says when it was last used
        self.folder.mkdir(parents=True, exist_ok=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.release()

    def delete(self) -> None:
        delete(self.folder)


def label_of(folder: Path) -> Path:
    labels = cache_folder() / "labels"
    labels.mkdir(parents=True, exist_ok=True)
    return labels / f"{folder.parent.name}-{folder.name}"


def delete(folder: Path) -> None:
    """In one step, since a kill must not leave half of an entry."""
    doomed = cache_folder() / "scratch" / uuid.uuid4().hex
    doomed.parent.mkdir(exist_ok=True)
    label_of(doomed).write_text("\n")
    with suppress(FileNotFoundError):  # another has been quicker
        move_over(folder, doomed)
        remove(doomed)
    for path in (folder, doomed):
        label_of(path).unlink(missing_ok=True)


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """In the cache, as the usual place may be too small. Those that killed processes left are removed."""
    for folder in folders_of("scratch"):
        with suppress(OSError), if_free(label_of(folder)) as is_free:
            if is_free:
                delete(folder)
    with Entry("scratch", uuid.uuid4().hex) as entry:
        try:
            yield entry.folder
        finally:
            entry.delete()


def folders_of(kind: str) -> list[Path]:
    """Only a label proves that a directory is an entry, since VISGAIN_CACHE may point among a user's files."""
    return sorted(path for path in (cache_folder() / kind).glob("*/") if KEY.fullmatch(path.name) and has_label(path))


def has_label(directory: Path) -> bool:
    with suppress(FileNotFoundError):
        return label_of(directory).stat().st_size > 0
    return False


def described(folder: Path, is_free: bool) -> dict[str, Any]:
    label = label_of(folder)
    about = label.read_text(encoding="utf-8", errors="replace")
    used = label.stat().st_mtime
    return {
        "kind": folder.parent.name,
        "key": folder.name,
        "about": about.strip(),
        "bytes": tree_bytes(folder),
        "unused_days": max(0, time.time() - used) / DAY if is_free else 0,
        "in_use": not is_free,
    }


def entries_of(kinds: Collection[str]) -> Iterator[tuple[Path, dict[str, Any]]]:
    """No job can start on an entry while it is being looked at."""
    for folder in (folder for kind in kinds for folder in folders_of(kind)):
        with suppress(FileNotFoundError), if_free(label_of(folder)) as is_free:
            yield folder, described(folder, is_free)


def list_cache() -> list[dict[str, Any]]:
    """Each entry's `kind`, `key`, what it is `about`, its `bytes`, its `unused_days`, and whether it is `in_use`."""
    return [entry for _, entry in entries_of(KINDS)]


def prune_cache(days: float = 30, kinds: str | Sequence[str] = (), *, dry_run: bool = False) -> list[dict[str, Any]]:
    """Remove the entries that have gone unused for `days`, and return them. `judge` and `runs` go only if named."""
    kinds = [kinds] if isinstance(kinds, str) else kinds
    if unknown := [kind for kind in kinds if kind not in KINDS]:
        raise VisgainError(f"the cache has no kind {unknown[0]!r}, only {', '.join(KINDS)}")
    if not days >= 0:
        raise VisgainError(f"the days for which an entry has gone unused must be 0 or more, not {days}")
    pruned = []
    for folder, entry in entries_of(dict.fromkeys(kinds) or [kind for kind in KINDS if kind not in COSTLY]):
        if entry["in_use"]:
            continue
        is_stale = entry["unused_days"] >= days or entry["kind"] == "scratch"
        pruned += [entry] * is_stale
        if not dry_run:
            delete(folder) if is_stale else remove_drafts(folder)
    return pruned
