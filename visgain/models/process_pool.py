"""Call a function in worker processes, and receive the tensors of its result in pinned memory.

The workers are forked, so they inherit the loaded processor and never import the user's main module. DataLoader would
need /dev/shm, of which a container has 64 MB by default. And a child of multiprocessing frees the parent's atexit
callbacks, which crashes it if they hold a Ray client.
"""

import gc
import io
import mmap
import os
import pickle
import signal
import traceback
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from queue import SimpleQueue
from typing import Any

import cv2
import torch
from torch import Tensor

from visgain.errors import VisgainError

BUFFER_BYTES = 256 << 20  # for one result, of which only the pages in use take memory. The excess is pickled
ALIGNMENT = 64

TensorLocation = tuple[int, torch.dtype, tuple[int, ...]]  # byte offset, dtype and shape


def get_tensor_view(buffer: Tensor, location: TensorLocation) -> Tensor:
    offset, dtype, shape = location
    return buffer[offset : offset + torch.Size(shape).numel() * dtype.itemsize].view(dtype).view(shape)


class BufferPickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, buffer: Tensor) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.buffer = buffer
        self.byte_count = 0

    def persistent_id(self, value: Any) -> TensorLocation | None:
        if type(value) is not Tensor or self.byte_count + value.nbytes > len(self.buffer):
            return None
        location = self.byte_count, value.dtype, tuple(value.shape)
        get_tensor_view(self.buffer, location).copy_(value)
        self.byte_count += value.nbytes + -value.nbytes % ALIGNMENT
        return location


class BufferUnpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, buffer: Tensor) -> None:
        super().__init__(file)
        self.buffer = buffer

    def persistent_load(self, location: TensorLocation) -> Tensor:
        return get_tensor_view(self.buffer, location)


@dataclass
class Worker:
    pid: int
    connection: Connection
    buffer: Tensor  # anonymous shared memory


def serve_requests(function: Callable[[Any], Any], connection: Connection, buffer: Tensor) -> None:
    """Reply to each item with the pickled result, the bytes that it takes in `buffer`, and any error, until EOF."""
    gc.freeze()  # collecting the parent's garbage could free a CUDA tensor, which aborts a forked process
    gc.enable()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    os.nice(5)  # the thread that queues kernels comes first
    torch.set_num_threads(1)
    while True:
        item = connection.recv()
        file = io.BytesIO()
        pickler = BufferPickler(file, buffer)
        try:
            pickler.dump(function(item))
        except Exception as error:
            error.add_note(traceback.format_exc())
            connection.send((b"", 0, error))
        else:
            connection.send((file.getvalue(), pickler.byte_count, None))


def fork_worker(function: Callable[[Any], Any], siblings: list[Worker]) -> Worker:
    buffer = torch.frombuffer(mmap.mmap(-1, BUFFER_BYTES), dtype=torch.uint8)
    parent_connection, child_connection = Pipe()
    pid = os.fork()
    if pid == 0:
        try:
            # Then only the parent has these, so a worker gets EOF however the parent ends.
            for connection in (parent_connection, *(sibling.connection for sibling in siblings)):
                connection.close()
            serve_requests(function, child_connection, buffer)
        finally:
            os._exit(1)
    child_connection.close()
    return Worker(pid, parent_connection, buffer)


def kill_workers(workers: list[Worker]) -> None:
    for worker in workers:
        with suppress(ProcessLookupError):
            os.kill(worker.pid, signal.SIGKILL)
    for worker in workers:
        with suppress(ChildProcessError):  # where SIGCHLD is ignored, the kernel reaps them
            os.waitpid(worker.pid, 0)


@contextmanager
def prepare_to_fork() -> Iterator[None]:
    """A worker must not inherit OpenCV's thread pool, or collect garbage before it has frozen the parent's objects."""
    thread_count = cv2.getNumThreads()
    was_collecting = gc.isenabled()
    cv2.setNumThreads(1)
    gc.disable()
    try:
        yield
    finally:
        cv2.setNumThreads(thread_count)
        if was_collecting:
            gc.enable()


class ProcessPool[Item, Result]:
    """Call it like `function`, from several threads at once. `function` must use neither CUDA nor Polars.

    The workers end when the pool is garbage collected, or when this process ends.
    """

    def __init__(self, function: Callable[[Item], Result], process_count: int, pin_memory: bool) -> None:
        self.pin_memory = pin_memory
        self.idle_workers: SimpleQueue[Worker] = SimpleQueue()
        workers: list[Worker] = []
        weakref.finalize(self, kill_workers, workers)
        with prepare_to_fork():
            for _ in range(process_count):
                workers.append(fork_worker(function, workers))
                self.idle_workers.put(workers[-1])

    def __call__(self, item: Item) -> Result:
        worker = self.idle_workers.get()
        try:
            worker.connection.send(item)
            pickled, byte_count, error = worker.connection.recv()
            buffer = torch.empty(byte_count, dtype=torch.uint8, pin_memory=self.pin_memory)
            buffer.numpy()[:] = worker.buffer.numpy()[:byte_count]  # torch would start a thread team to copy
        except EOFError, OSError:
            raise VisgainError(
                f"the preprocessing worker {worker.pid} died, most likely for lack of memory: run the same command "
                "again, with a lower score.processes if it recurs. Finished work is saved"
            ) from None
        finally:
            self.idle_workers.put(worker)
        if error:
            raise error
        return BufferUnpickler(io.BytesIO(pickled), buffer).load()
