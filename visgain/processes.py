"""Start Python programs that can't outlive this process."""

import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from visgain.storage import PACKAGE


@contextmanager
def guarded(
    arguments: list[str], folder: Path, environment: Mapping[str, str], output: IO[str] | int = subprocess.PIPE
) -> Iterator[subprocess.Popen[str]]:
    """Runs `python -m` with these arguments. When the block ends, so has every process that it started."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
    with subprocess.Popen(
        [sys.executable, "-P", PACKAGE / "guard.py", sys.executable, "-m", *arguments],
        cwd=folder,
        env={**os.environ, "PATH": path, "PYTHONUNBUFFERED": "1", **environment},  # stages call `python`
        stdin=subprocess.PIPE,
        stdout=output,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,  # or Ctrl-C would end the guard before it has done its work
    ) as guard:
        try:
            yield guard
        finally:
            guard.communicate()  # closes its input, and takes what is still written


def rank_and_count() -> tuple[int, int]:
    """Of this process among those that torchrun or `accelerate launch` has started."""
    if "LOCAL_RANK" not in os.environ:  # a cluster's own scripts may set WORLD_SIZE for a process that is alone
        return 0, 1
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
