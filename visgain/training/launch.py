"""Start a training's ranks on this machine. They meet through a file: torchrun's store listens on all networks."""

import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from visgain.cache import scratch_folder
from visgain.errors import OutOfMemory, VisgainError
from visgain.models.memory import shrinking
from visgain.processes import guarded
from visgain.settings import Settings
from visgain.storage import write_json
from visgain.training.course import Course
from visgain.training.steps import MICRO_BATCH_SIZE, NEEDS_MEMORY

STANDARD_ERROR = 2
ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


def launch(
    course: Course, settings: Settings, device: torch.device, on_loss: Callable[[float], object]
) -> dict[str, Any]:
    count = settings.train.processes
    if device.type == "cuda" and count > torch.cuda.device_count():
        raise VisgainError(f"train.processes is {count}, and this machine has {torch.cuda.device_count()} GPUs")
    done: dict[str, Any] = {}

    def attempt(micro_batch_size: int) -> Iterator[tuple[int, float]]:
        values = settings.model_dump(mode="json")
        if settings.train.parallel == "fsdp":  # under DDP each rank shrinks its own micro-batches
            values["train"]["micro_batch_size"] = micro_batch_size
        with scratch_folder() as folder:
            write_json(folder / "job.json", {"course": course.model_dump(mode="json"), "settings": values})
            yield from enumerate(run_ranks(folder, count))
            done.update(json.loads((folder / "done.json").read_bytes()))

    # Under FSDP all ranks start again, from the last checkpoint, when one runs out of memory.
    reported = 0
    micro_batch_size = settings.train.micro_batch_size or MICRO_BATCH_SIZE
    for step, loss in shrinking(attempt, micro_batch_size, "train.micro_batch_size", NEEDS_MEMORY):
        if step == reported:
            on_loss(loss)
            reported += 1
    return done


def run_ranks(folder: Path, count: int) -> Iterator[float]:
    """Gives the losses as they come. When one rank fails, the others are ended."""
    shared = {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count), **ON_LOOPBACK}
    shared["OMP_NUM_THREADS"] = str(max(1, torch.get_num_threads() // count))
    command = ["visgain.training.rank", str(folder)]
    with ExitStack() as stack:
        losses = stack.enter_context((folder / "losses").open("a+b"))
        ranks = [
            stack.enter_context(guarded(command, Path(), shared | {"RANK": rank, "LOCAL_RANK": rank}, STANDARD_ERROR))
            for rank in map(str, range(count))
        ]
        while True:
            codes = [rank.poll() for rank in ranks]
            yield from (float(line) for line in losses.readlines())
            if any(codes):
                raise failure(folder, codes)
            if None not in codes:
                return
            time.sleep(0.1)


def failure(folder: Path, codes: list[int | None]) -> Exception:
    """The first fault: the other ranks then fail for want of that one."""
    for rank, code in enumerate(codes):
        if code and not (folder / f"fault-{rank}.json").exists():
            return VisgainError(
                f"rank {rank} died with status {code}: the same command goes on from the last checkpoint"
            )
    fault = json.loads(min(folder.glob("fault-*.json"), key=os.path.getmtime).read_bytes())
    return {"memory": OutOfMemory, "expected": VisgainError}.get(fault["kind"], RuntimeError)(fault["message"])
