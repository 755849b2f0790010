"""Write a file or directory at a path that the user has named: whole, and by one process at a time."""

import glob
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from visgain.errors import OutputConflict
from visgain.locks import refusing_others
from visgain.ownership import DISPOSABLE_NAME, check_replaceable, read_own_json
from visgain.run import TRAINING_LOG
from visgain.storage import draft_of, move_over, remove, remove_drafts

COMPLETION_MARKERS = "config.json", "visgain.json"


def check_output(target: Path, is_directory: bool = True, may_replace_model: bool = False) -> None:
    """Raise OutputConflict unless `target` is absent, an empty directory or a model that may be replaced."""
    if not target.exists():
        return
    if may_replace_model and read_own_json(target / TRAINING_LOG):
        check_replaceable(target)
    elif not (is_directory and target.is_dir()) or list_entries(target):
        kind = "a new or empty directory" if is_directory else "a new file"
        raise OutputConflict(f"{target} already exists: remove it, or name {kind}")


def list_entries(directory: Path) -> list[Path]:
    """Without visgain's temporary files, and without the directory that ext4 keeps at a mount point."""
    return [
        path for path in directory.iterdir() if not DISPOSABLE_NAME.fullmatch(path.name) and path.name != "lost+found"
    ]


@contextmanager
def write_output(target: Path, is_directory: bool = True, may_replace_model: bool = False) -> Iterator[Path]:
    """Yield a temporary path. What the block creates there becomes `target`, or what `target` links to.

    The temporary files of a killed process are removed first.
    """
    check_output(target, is_directory, may_replace_model)
    real_target = target.resolve()
    # A rename would fail on a mount point, lose an empty directory's permissions, and strand a shell that is in it.
    is_in_place = real_target.is_dir() and (
        not list_entries(real_target) or os.path.ismount(real_target) or real_target == Path.cwd()
    )
    sibling = real_target / "output" if is_in_place else real_target
    sibling.parent.mkdir(parents=True, exist_ok=True)
    lock_path = sibling.with_name(f".{sibling.name}.visgain.lock")
    with refusing_others(lock_path, f"another visgain is writing {target}"):
        draft = draft_of(sibling)
        try:
            remove_drafts(sibling.parent, of=glob.escape(sibling.name))
            check_output(target, is_directory, may_replace_model)  # the lock's last holder may have finished meanwhile
            yield draft
            check_output(target, is_directory, may_replace_model)
            if draft.exists():
                (move_entries if is_in_place else move_over)(draft, real_target)
        finally:
            remove(draft)
            lock_path.unlink(missing_ok=True)


def move_entries(source: Path, target: Path) -> None:
    stale_entries = {path.name: path for path in list_entries(target)}
    for path in sorted(source.iterdir(), key=lambda path: path.name in COMPLETION_MARKERS):
        stale_entries.pop(path.name, None)
        move_over(path, target / path.name)
    for path in stale_entries.values():
        remove(path)
