"""The processes of one training, as a launcher's environment describes them. One process alone needs no group."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import Any

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs
from accelerate.utils import check_cuda_p2p_ib_support, gather_object

from visgain.processes import rank_and_count

PATIENCE = timedelta(hours=3)  # the first rank may take gains over, or save a model, while the others wait


class Ranks:
    def __init__(self, device: torch.device) -> None:
        self.index, self.count = rank_and_count()
        self.is_first = self.index == 0
        self.accelerator: Any = None
        if self.count > 1:
            if device.type == "cuda" and not check_cuda_p2p_ib_support():  # Accelerate demands these on an RTX 4090
                os.environ.update(NCCL_P2P_DISABLE="1", NCCL_IB_DISABLE="1")
            # Ranks make unequal numbers of passes, so a pass must not exchange buffers.
            ddp = DistributedDataParallelKwargs(broadcast_buffers=False, gradient_as_bucket_view=True)
            handlers = [InitProcessGroupKwargs(backend_of(device), timeout=PATIENCE), ddp]
            self.accelerator = Accelerator(cpu=device.type == "cpu", mixed_precision="no", kwargs_handlers=handlers)

    def gather(self, value: Any) -> list[Any]:
        """Each rank's value. It waits for them all."""
        return gather_object([value]) if self.accelerator else [value]

    def from_first(self, value: Any) -> Any:
        return self.gather(value)[0]

    @contextmanager
    def first_before_the_rest(self) -> Iterator[None]:
        with self.accelerator.main_process_first() if self.accelerator else nullcontext():
            yield


def backend_of(device: torch.device) -> str:
    return "nccl" if device.type == "cuda" else "gloo"
