"""Copies between host and device that never block the thread that queues kernels."""

import numpy as np
import torch
from torch import Tensor


def pin_for_device(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy from pageable memory first waits for every kernel that is queued on the stream."""
    return tensor.pin_memory() if device.type == "cuda" and tensor.is_cpu else tensor


def copy_to_device(values: Tensor | np.ndarray, device: torch.device) -> Tensor:
    return pin_for_device(torch.as_tensor(values), device).to(device, non_blocking=True)


def concat_on_device(tensors: list[Tensor], device: torch.device) -> Tensor:
    """Concatenate along dimension 0, copying each of `tensors` directly to its offset in the result."""
    if all(tensor.device.type == device.type for tensor in tensors):
        return torch.cat(tensors)
    lengths = [len(tensor) for tensor in tensors]
    result = torch.empty(sum(lengths), *tensors[0].shape[1:], dtype=tensors[0].dtype, device=device)
    for target, source in zip(result.split(lengths), tensors, strict=True):
        target.copy_(pin_for_device(source, device), non_blocking=True)
    return result


class HostCopy:
    """A device-to-host copy in flight."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor.to("cpu", non_blocking=True)
        self.event = torch.cuda.Event(blocking=True) if tensor.is_cuda else None
        if self.event:
            self.event.record()

    def wait_for_result(self) -> Tensor:
        if self.event:
            self.event.synchronize()
        return self.tensor
