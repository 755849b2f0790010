"""Run a command, and end it with all that it started once standard input closes.

That input is a pipe from the process that wants the command run, so it closes however that process ends, `kill -9`
included. This file is run by its path and imports nothing of visgain's, so that it starts at once.
"""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import psutil

GRACE_SECONDS = 10


def end_all(leader: int) -> None:
    """The process group, and those below it that started one of their own, as Prefect's runs and servers do."""
    family = []
    with suppress(psutil.NoSuchProcess):
        family = psutil.Process(leader).children(recursive=True)
    for process in psutil.process_iter():
        with suppress(ProcessLookupError):
            family += [process] * (os.getpgid(process.pid) == leader)
    with suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGTERM)
    deadline = time.monotonic() + GRACE_SECONDS
    while (family := list(filter(is_running, family))) and time.monotonic() < deadline:
        time.sleep(0.05)
    for process in family:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def is_running(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def main() -> None:
    over = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: over.set())
    command = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL, start_new_session=True)

    def end_after(wait: Callable[[], object]) -> None:
        wait()
        over.set()

    for wait in (lambda: os.read(0, 1), command.wait):
        threading.Thread(target=end_after, args=[wait], daemon=True).start()
    over.wait()
    end_all(command.pid)
    code = command.wait()
    sys.exit(code if code >= 0 else 128 - code)


if __name__ == "__main__":
    main()
