"""Go on with smaller batches when a device runs out of memory."""

import gc
import sys
from collections.abc import Callable, Iterator

import torch
from accelerate.utils.memory import should_reduce_batch_size

from visgain.errors import OutOfMemory, VisgainError

REMEDY = "Lower model.max_length, give images fewer tiles in model.image_options, or use a larger device"


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError | OutOfMemory) or should_reduce_batch_size(error)


def shrinking[Item](
    work: Callable[[int], Iterator[Item]], size: int, setting: str, remedy: str = REMEDY
) -> Iterator[Item]:
    """`work` gets the size of its batches, and each time must go on from the last item that it gave."""
    while True:
        try:
            yield from work(size)
            return
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        # Out here, since the error's traceback holds on to the batch.
        if size == 1:
            raise VisgainError(f"the device ran out of memory with a single record. {remedy}")
        size //= 2
        gc.collect()
        torch.cuda.empty_cache()
        print(f"note: the device ran out of memory, so this goes on with {setting} {size:,}", file=sys.stderr)
