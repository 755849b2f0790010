"""Outputs that are made beside a run, and take the place of its own only once they are all there."""

from collections.abc import Iterator
from contextlib import contextmanager

from visgain.errors import Damaged
from visgain.run import Run
from visgain.storage import move_over, remove


@contextmanager
def staging(run: Run) -> Iterator[Run]:
    """A run to fill in place of `run`. After a failure it stays, so that the next attempt can go on from its ingest."""
    staged = Run(run.partial)
    staged.root.mkdir(parents=True, exist_ok=True)
    for path in set(staged.root.iterdir()) - {staged.ingest, staged.journal}:
        remove(path)
    (staged.root / ".gitignore").write_text("*\n")
    try:
        yield staged
    except BaseException as error:
        if isinstance(error, Damaged) or not any(staged.journal.glob("*.json")):
            remove(staged.root)
        raise
    for path in sorted(staged.root.glob("[!.]*"), key=lambda path: path == staged.ingest):  # the costliest goes last
        move_over(path, run.root / path.name)
    remove(staged.root)
