"""Dividing one machine's threads and GPUs among the runs that share it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import torch
from filelock import FileLock, Timeout

from plugformer.training.job import Job
from plugformer.utils.host import host_memory, usable_cores

PROCESS_BYTES = 500_000_000
"""What a worker takes besides its run's tensors."""
MEMORY_SHARE = 0.5
"""Of the machine's memory, the most that runs side by side are expected to take."""


@dataclass(frozen=True)
class Demand:
    """What one run needs of the machine."""

    memory: int = 0
    cuda: bool = False
    threads: int | None = None
    timed: bool = False
    """Whether `train.seconds` sets its length, so that sharing the machine would change its result."""
    devices: int = 1
    """How many GPUs of one machine it spans, or on a CPU how many processes."""
    nodes: int = 1
    cpu_only: bool = False
    """Whether it asks for a CPU. `cuda` does not say, since a cluster's login node may have no GPU."""

    @classmethod
    def of(cls, job: Job) -> "Demand":
        run = job.run
        return cls(
            memory=job.ample_host_memory(),
            cuda=job.hardware.cuda,
            threads=run.threads,
            timed=run.train.seconds is not None,
            devices=run.devices,
            nodes=run.nodes,
            cpu_only=run.device == "cpu",
        )


@dataclass(frozen=True)
class Share:
    """What one run is given of the machine."""

    gpus: tuple[int, ...] = ()
    """The GPU of each of its ranks, as this process numbers them. Empty on a CPU."""
    threads: int = 1
    """Each rank's, unless the run sets `threads`."""
    runs_at_once: int = 1


class CrowdedOut(Exception):
    """A run found no room on a GPU that it shared. It has not failed, and is to be tried again alone."""


@dataclass(frozen=True)
class Resources:
    threads: int | None = None
    """Each run's, unless it sets `threads`. None leaves them to PyTorch or the cluster's scheduler."""
    at_once: int = 1
    gpus: bool = True
    """Whether the runs may use GPUs."""

    @classmethod
    def among(cls, workers: int) -> "Resources":
        """PyTorch's threads, divided equally."""
        return cls(max(1, torch.get_num_threads() // workers), workers)

    @classmethod
    def filled_by(cls, demands: Sequence[Demand], cores: int) -> "Resources":
        """A run for each GPU, or else for each core, as far as memory allows."""
        cuda = any(each.cuda for each in demands)
        threads = max(each.threads or 1 for each in demands)
        at_once = min(len(demands), torch.cuda.device_count() if cuda else cores // threads)
        if (memory := host_memory()) is not None:
            bytes_per_run = PROCESS_BYTES + max(each.memory for each in demands)
            at_once = min(at_once, int(MEMORY_SHARE * memory / bytes_per_run))
        if at_once < 2 or any(each.timed for each in demands):
            return cls()
        return cls(max(1, cores // at_once), at_once, cuda)

    @contextmanager
    def claimed(self, folder: Path, demand: Demand = Demand()) -> Iterator[Share]:
        """Take this run's threads and GPUs. Each run locks the first free slot, a numbered file, and so gets its GPU.

        The lock of a process that dies is released.
        """
        before = torch.get_num_threads()
        threads = self.threads or max(1, before // demand.devices)
        torch.set_num_threads(threads)
        try:
            if self.at_once > 1 and self.gpus and demand.devices == 1 and (gpus := torch.cuda.device_count()) > 1:
                with _free_slot(folder) as slot:
                    torch.cuda.set_device(slot % gpus)
                    try:
                        yield Share((slot % gpus,), threads, self.at_once)
                    finally:
                        torch.cuda.empty_cache()  # this process's next run may get another GPU
            else:
                yield Share(tuple(range(demand.devices * demand.cuda)), threads, self.at_once)
        finally:
            torch.set_num_threads(before)


def default_workers() -> int:
    """One run for each GPU, or else for each core."""
    return torch.cuda.device_count() or usable_cores()


@contextmanager
def _free_slot(folder: Path) -> Iterator[int]:
    for slot in count():
        try:
            lock = FileLock(folder / f"slot-{slot}.lock").acquire(blocking=False)
        except Timeout:
            continue
        with lock:
            yield slot
        return
