"""Data parallelism: the ranks of a run, and what they say to each other. One process is a single rank."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from plugformer.composition.run import RunSpec
from plugformer.registry.errors import ConfigError
from plugformer.training.devices.hardware import Hardware

_last_group: list[object] = []
"""Kept so that DDP's wrapper is not the group's last owner. That would wait for Gloo's threads while it holds Python's
lock, which a thread may still need in order to free the last tensor that it reduced, and the rank would hang."""


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1
    parallel: str | None = None
    """None outside torchrun."""
    nodes: int = 1
    """Each holds `size / nodes` ranks with consecutive numbers."""

    @classmethod
    def find(cls, run: RunSpec) -> "Ranks":
        if not {"RANK", "LOCAL_RANK", "WORLD_SIZE"} <= os.environ.keys():
            if run.parallel is not None:
                raise ConfigError(
                    f"parallel={run.parallel} would do nothing in one process. Start the command with "
                    "`torchrun --nproc-per-node N -m plugformer train ...`."
                )
            return cls()
        size = int(os.environ["WORLD_SIZE"])
        nodes = size // int(os.environ.get("LOCAL_WORLD_SIZE", size))
        return cls(int(os.environ["RANK"]), size, run.parallel or "ddp", nodes)

    @property
    def leads(self) -> bool:
        """Whether this is the rank that writes files and prints."""
        return self.rank == 0

    @property
    def sharded(self) -> bool:
        return self.parallel in ("fsdp", "hsdp")

    def backend(self, hardware: Hardware) -> str:
        """PyTorch for Windows has no NCCL. Gloo does all that DDP asks of it there, through the host's memory."""
        if hardware.cuda and dist.is_nccl_available():
            return "cpu:gloo,cuda:nccl"
        if hardware.cuda and self.sharded:
            raise ConfigError("parallel=fsdp on GPUs needs NCCL, which this PyTorch lacks. Use parallel=ddp.")
        return "gloo"

    @contextmanager
    def joined(self, hardware: Hardware) -> Iterator[None]:
        if self.parallel is None or dist.is_initialized():
            yield
            return
        dist.init_process_group(self.backend(hardware))
        self.wait()
        try:
            yield
        finally:
            _last_group[:] = [dist.group.WORLD]
            dist.destroy_process_group()

    def sum(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def agree(self, *values: int) -> list[int]:
        """The largest of each value over the ranks. It travels between hosts, and waits for no GPU."""
        if self.size == 1:
            return list(values)
        dist.all_reduce(tensor := torch.tensor(values, dtype=torch.int64), dist.ReduceOp.MAX)
        return tensor.tolist()

    def merge(self, values: dict[str, str]) -> dict[str, str]:
        """The entries of all the ranks. Where several have a key, the lowest rank's value is taken."""
        if self.agree(len(values)) == [0] or self.size == 1:
            return values
        dist.all_gather_object(gathered := [values] * self.size, values)
        return {key: value for each in reversed(gathered) for key, value in each.items()}

    def wait(self) -> None:
        self.agree(0)


ALONE = Ranks()
