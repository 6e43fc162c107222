"""Warming up and capturing a CUDA graph, in the way of PyTorch's notes on CUDA semantics."""

import gc
import threading
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

Step = Callable[[Tensor], Tensor]
_lock = threading.Lock()
"""A process can capture one graph at a time."""


def warm_up(step: Step, given: Tensor) -> Tensor:
    """Run it on the stream that captures, so that cuBLAS sets up its workspace there beforehand."""
    with _lock, torch.cuda.device(given.device):
        side, main = _side_stream(given.device), torch.cuda.current_stream()
        side.wait_stream(main)
        with torch.cuda.stream(side):
            result = step(given)
        main.wait_stream(side)
        return result.clone()


class CudaGraph:
    """Capturing runs the step's Python and none of its kernels. It shares its working memory with `beside`."""

    def __init__(self, step: Step, given: Tensor, beside: "CudaGraph | None") -> None:
        self.given, self.graph = given, torch.cuda.CUDAGraph()
        pool, collecting = None if beside is None else beside.graph.pool(), gc.isenabled()
        with _lock, torch.cuda.device(given.device):
            gc.disable()  # freeing an old graph now would spoil this one
            try:
                with torch.cuda.graph(self.graph, pool, _side_stream(given.device), capture_error_mode="thread_local"):
                    self.result = step(given)
            finally:
                if collecting:
                    gc.enable()

    def replay(self) -> Tensor:
        """On what `given` now holds. The result is a copy, since the next replay of any graph may overwrite it."""
        with torch.cuda.device(self.given.device):
            self.graph.replay()
        return self.result.clone()


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
