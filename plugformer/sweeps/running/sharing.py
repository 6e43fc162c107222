"""Dividing one machine's threads and GPUs among the runs that share it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import torch
from filelock import FileLock, Timeout


@dataclass(frozen=True)
class Resources:
    threads: int | None = None
    """Each run's, unless it sets `threads`. None leaves them to PyTorch or the cluster's scheduler."""
    parallel: bool = False

    @classmethod
    def among(cls, workers: int) -> "Resources":
        return cls(max(1, torch.get_num_threads() // workers), workers > 1)

    @contextmanager
    def claimed(self, folder: Path) -> Iterator[None]:
        """Take the first free seat, and the GPU that goes with it. A process that dies gives its seat up."""
        before = torch.get_num_threads()
        torch.set_num_threads(self.threads or before)
        try:
            if self.parallel and (gpus := torch.cuda.device_count()) > 1:
                with _seat(folder) as seat:
                    torch.cuda.set_device(seat % gpus)
                    try:
                        yield
                    finally:
                        torch.cuda.empty_cache()  # this process may sit at another GPU next
            else:
                yield
        finally:
            torch.set_num_threads(before)


def natural_workers() -> int:
    """One run for each GPU, or else for each core."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return torch.cuda.device_count() or cores or 1


@contextmanager
def _seat(folder: Path) -> Iterator[int]:
    for seat in count():
        try:
            lock = FileLock(folder / f"seat-{seat}.lock").acquire(blocking=False)
        except Timeout:
            continue
        with lock:
            yield seat
        return
