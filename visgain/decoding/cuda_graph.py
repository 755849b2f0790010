"""Replay a function's kernels as one CUDA graph. A decode step is hundreds of kernels of a few microseconds each."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map


class GraphedFunction:
    """`function` must be idempotent, never synchronize, and get arguments of the same shapes in every call."""

    def __init__(self, function: Callable[..., Tensor], *arguments: Any) -> None:
        self.static_arguments = tree_map(torch.clone, arguments)
        function(*self.static_arguments)  # compilation and autotuning can't run during a capture
        self.graph = torch.cuda.CUDAGraph()
        # Other threads wait for copies of features in the meantime.
        with torch.cuda.graph(self.graph, capture_error_mode="thread_local"):
            self.static_output = function(*self.static_arguments)

    def __call__(self, *arguments: Any) -> Tensor:
        """The next call overwrites the result."""
        for static, argument in zip(tree_leaves(self.static_arguments), tree_leaves(arguments), strict=True):
            static.copy_(argument)
        self.graph.replay()
        return self.static_output
