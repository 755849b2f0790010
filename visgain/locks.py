"""Locks on files, which end with their process however it ends. filelock's can't be shared among readers."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from visgain.errors import VisgainError
from visgain.run import Run


def lock(path: Path, shared: bool = False, wait: bool = False) -> int:
    """The descriptor that holds the lock. Without `wait`, it raises BlockingIOError where another holds it."""
    while True:
        with ExitStack() as on_failure:
            descriptor = os.open(path, (os.O_RDONLY if shared else os.O_RDWR) | os.O_CREAT, 0o666)
            on_failure.callback(os.close, descriptor)
            fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
            if os.fstat(descriptor).st_nlink:  # or its last holder has removed the file
                on_failure.pop_all()
                return descriptor


def unlock(descriptor: int) -> None:
    """Closing alone would leave the lock with any forked process that has inherited `descriptor`."""
    fcntl.flock(descriptor, fcntl.LOCK_UN)
    os.close(descriptor)


@contextmanager
def if_free(path: Path, shared: bool = False) -> Iterator[bool]:
    """Whether the lock is now held."""
    with ExitStack() as held:
        try:
            held.callback(unlock, lock(path, shared))
        except BlockingIOError:
            is_free = False
        else:
            is_free = True
        yield is_free


@contextmanager
def refusing_others(path: Path, refusal: str, shared: bool = False) -> Iterator[None]:
    with if_free(path, shared) as is_free:
        if not is_free:
            raise VisgainError(f"{refusal}: wait for it to end, or use another folder")
        yield


@contextmanager
def using_scores(run: Run, job: str | None = None) -> Iterator[None]:
    """Any number may read a run, while nothing scores into it. Only one at a time may do `job`."""
    with ExitStack() as locks:
        is_run = run.scores.exists() or run.lock().exists()
        if is_run and os.access(run.root, os.W_OK):  # a wrong folder gets no lock file, nor a read-only one
            locks.enter_context(refusing_others(run.lock(), f"another visgain is scoring into {run.root}", shared=True))
            if job:
                locks.enter_context(refusing_others(run.lock(job), f"another visgain is running {job} in {run.root}"))
        yield
