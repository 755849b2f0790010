"""Decide whether a job compiles its layers, and keep them compiled only if they match the eager ones."""

import sys
import time
from collections.abc import Callable

import torch
from torch import Tensor

from visgain.errors import one_line
from visgain.models.compilation import disable_compilation, enable_compilation
from visgain.models.forward import Row, token_losses
from visgain.models.trial import TOLERANCE, build_probe_rows
from visgain.models.vlm import Vlm
from visgain.settings import CompileMode

# Records times parameters. For a 7B model on an H100, about 16 s of compilation saves 8 ms a record.
MIN_WORK_TO_COMPILE = 1.4e13
MAX_GRADIENT_ERROR = {torch.float32: 0.01, torch.bfloat16: 0.3}  # relative to the norm

Probe = Callable[[Vlm, list[Row]], tuple[Tensor, Tensor | None]]  # returns the losses, and perhaps a gradient


def should_compile(vlm: Vlm, mode: CompileMode, record_count: float) -> bool:
    if vlm.family is None or not record_count:
        return False
    if mode != "auto":
        return mode
    return vlm.has_flash_attention and record_count * vlm.model.num_parameters() >= MIN_WORK_TO_COMPILE


@torch.no_grad()
def probe_losses(vlm: Vlm, rows: list[Row]) -> tuple[Tensor, None]:
    return token_losses(vlm, rows), None


def compile_with_check(vlm: Vlm, probe: Probe = probe_losses) -> None:
    """Compile the layers by running `probe`. After any failure or mismatch they stay eager, with a note."""
    start_time = time.perf_counter()
    print(f"Compiling the layers of {vlm.name}", file=sys.stderr)
    try:
        failure_reason = find_mismatch(vlm, probe)
    except Exception as error:  # most often, there is no C compiler
        failure_reason = f"compiling failed with {type(error).__name__}: {one_line(error, 200)}"
    if failure_reason:
        disable_compilation(vlm)
        print(f"note: {vlm.name} runs uncompiled: {failure_reason}", file=sys.stderr)
    else:
        print(f"Compiled in {time.perf_counter() - start_time:.0f} s", file=sys.stderr)


def find_mismatch(vlm: Vlm, probe: Probe) -> str | None:
    expected_losses, expected_gradient = probe(vlm, build_probe_rows(vlm))
    enable_compilation(vlm)
    losses, gradient = probe(vlm, build_probe_rows(vlm))
    difference = float((losses - expected_losses).abs().mean())
    if not difference <= TOLERANCE[vlm.dtype]:
        return f"the compiled losses differ by {difference:.3g} nats"
    if gradient is not None and expected_gradient is not None:
        error = float((gradient - expected_gradient).norm() / expected_gradient.norm())
        if not error <= MAX_GRADIENT_ERROR[vlm.dtype]:
            return f"the compiled gradient differs by {error:.3g} of its norm"
    return None
