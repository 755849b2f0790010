"""Helpers for long loops: work ahead on threads, and a progress bar."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

from tqdm import tqdm

THREADS = min(os.cpu_count() or 1, 16)
LOG_LINE = {
    True: "{desc}: {percentage:.0f}% ({n:,} of {total:,}{unit}), {remaining} left{postfix}\n",
    False: "{desc}: {n:,}{unit}\n",
}


def map_ahead[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], ahead: int = 4 * THREADS
) -> Iterator[Result]:
    """Like `map`, on threads, with only `ahead` results held at a time."""
    pool = ThreadPoolExecutor(THREADS)
    try:
        yield from pool.map(function, items, buffersize=ahead)
    finally:
        pool.shutdown(cancel_futures=True)


def batch_by_size[Item](items: Iterable[Item], max_size: int, get_size: Callable[[Item], int]) -> Iterator[list[Item]]:
    """Yield consecutive items whose sizes sum to at most `max_size`. A larger item is a batch of its own."""
    batch: list[Item] = []
    batch_size = 0
    for item in items:
        item_size = get_size(item)
        if batch and batch_size + item_size > max_size:
            yield batch
            batch = []
            batch_size = 0
        batch.append(item)
        batch_size += item_size
    if batch:
        yield batch


def progress(items: Iterable[object] | None, label: str, unit: str, total: int | None = None, done: int = 0) -> tqdm:
    # Results come in bursts, a batch at a time, so only the overall mean gives a steady time left.
    # In a log each update is a whole line, so that it shows at once.
    style = {"mininterval": 0.2} if sys.stderr.isatty() else {"mininterval": 10, "bar_format": LOG_LINE[bool(total)]}
    return tqdm(items, label, total, unit=f" {unit}", smoothing=0, delay=0.5, miniters=1, initial=done, **style)
