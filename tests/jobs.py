"""Jobs in a process of their own, which note each unit of work that they finish, and may end in `kill -9`."""

import multiprocessing
import os
import signal
import threading
from pkgutil import resolve_name
from types import GeneratorType
from unittest.mock import patch

from visgain import storage
from visgain.scoring import score  # so that the server has imported it, and each job starts at once
from visgain.training import train

CHUNK = 8
SMALL_CHUNKS = {
    "visgain.chunks.CHUNK_ROWS": CHUNK,
    "visgain.data.ingest.PART_RECORDS": CHUNK,
    "visgain.data.shards.SHARD_BYTES": 50_000,
    "visgain.training.checkpoints.MOST_TIME_SAVING": float("inf"),
}
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload([__name__, score.__name__, train.__name__, "torch.distributed.checkpoint"])


def run_job(job, unit, cache, kill_at=None, delay=0.0):
    """The units that were finished: the calls of the function named `unit`, or the items that it gave."""
    cache.mkdir(parents=True, exist_ok=True)
    (log := cache / "units").write_bytes(b"")
    process = processes.Process(target=work, args=[job, unit, cache, log, kill_at, delay])
    process.start()
    process.join()
    assert process.exitcode == (0 if kill_at is None else -signal.SIGKILL)
    return log.stat().st_size


def work(job, unit, cache, log, kill_at, delay):
    os.environ["VISGAIN_CACHE"], storage.RESERVED_BYTES = str(cache), 0
    function, notes = resolve_name(unit), log.open("ab", buffering=0)
    killer = threading.Timer(delay, os.kill, [os.getpid(), signal.SIGKILL])

    def noted(result):
        notes.write(b".")
        if notes.tell() == kill_at:
            killer.start()
        return result

    def counting(*arguments):
        result = function(*arguments)
        return map(noted, result) if isinstance(result, GeneratorType) else noted(result)

    for name, value in {**SMALL_CHUNKS, unit: counting}.items():
        patch(name, value).start()
    # On a busy machine the trial at start-up may choose the other kernel, which rounds otherwise.
    patch("visgain.models.cpu.onednn_linear_wins", lambda: False).start()
    job()
    if kill_at is not None:
        killer.join()
