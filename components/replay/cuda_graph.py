"""Warming up and capturing a CUDA graph, in the way of PyTorch's notes on CUDA semantics."""

import gc
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from plugformer.components.torch_internals import clear_cublas_workspaces
from plugformer.registry.errors import BackendError

Step = Callable[[Tensor], Tensor]
WAIT = "called a synchronizing CUDA operation"
_lock = threading.RLock()
"""A process can capture one graph at a time."""


def warm_up(step: Step, inputs: Tensor) -> Tensor:
    """Run it on the stream that captures, so that libraries have set themselves up beforehand."""
    with _lock, torch.cuda.device(inputs.device):
        side = _side_stream(inputs.device)
        main = torch.cuda.current_stream()
        side.wait_stream(main)
        with torch.cuda.stream(side):
            result = step(inputs)
        main.wait_stream(side)
        return result.clone()


class CudaGraph:
    """A captured step. Capturing runs its Python and none of its kernels. It shares `pool_owner`'s memory pool."""

    def __init__(self, step: Step, inputs: Tensor, pool_owner: "CudaGraph | None") -> None:
        self.inputs = inputs
        self.graph = torch.cuda.CUDAGraph()
        pool = None if pool_owner is None else pool_owner.graph.pool()
        side = _side_stream(inputs.device)
        with _capturing(inputs.device), torch.cuda.graph(self.graph, pool, side, capture_error_mode="thread_local"):
            self.result = step(inputs)

    def replay(self) -> Tensor:
        """On what `inputs` now holds. The result is a copy, since the next replay of any graph may overwrite it."""
        with torch.cuda.device(self.inputs.device):
            self.graph.replay()
        return self.result.clone()


@contextmanager
def noting_waits(places: list[str]) -> Iterator[None]:
    """Adds each line at which PyTorch waits for the device. In a capture, such a wait would spoil the stream."""
    before, show = torch.cuda.get_sync_debug_mode(), warnings.showwarning

    def note(message: Warning | str, category: type[Warning], filename: str, lineno: int, *rest: Any) -> None:
        if str(message).startswith(WAIT):
            places.append(f"{Path(filename).name}:{lineno}")
        else:
            show(message, category, filename, lineno, *rest)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        warnings.filterwarnings("always", WAIT)
        warnings.showwarning = note  # type: ignore[assignment]
        torch.cuda.set_sync_debug_mode(before or "warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)


@contextmanager
def _capturing(device: torch.device) -> Iterator[None]:
    """Destroying any graph frees the cuBLAS workspace of its stream, which the surviving graphs would go on using.
    So, as in Inductor, each is made to allocate one in its own pool."""
    # The caller's stream is entered only to be restored: a capture that fails does not do that.
    with _lock, torch.cuda.device(device), torch.cuda.stream(torch.cuda.current_stream()):
        collecting = gc.isenabled()
        gc.disable()  # freeing an old graph now would spoil this one
        clear_cublas_workspaces()
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise BackendError(
                f"A decoding step could not be captured as a CUDA graph: {error}\n"
                "If a plugin's part needs the host in its step, it must not set graph_safe = True. "
                "To generate without graphs, set graph_safe = False on the model."
            ) from error
        finally:
            clear_cublas_workspaces()
            if collecting:
                gc.enable()


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
