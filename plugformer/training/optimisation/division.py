"""Dividing the work on whole matrices among ranks that hold copies of them (DDP), their rows (FSDP), or both."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

ENTRIES_AT_ONCE = 2**24
"""A rank is given whole matrices of up to so many entries in all, or else a single one, before it hands them back."""


@dataclass(frozen=True)
class Holders:
    """The ranks that hold a matrix. A group is None where there is no such division."""

    replicas: dist.ProcessGroup | None = None
    """Those with the same rows as this rank."""
    shards: dist.ProcessGroup | None = None
    """Those that hold one copy between them, cut as `torch.chunk` cuts. The last may have fewer rows, or none."""

    @classmethod
    def of_sharded(cls, parameter: Any) -> "Holders":
        """A stack of matrices is cut between its matrices, so that each of those is whole."""
        mesh, replicas, shards = parameter.device_mesh, None, None
        for axis, placement in enumerate(parameter.placements):
            if placement.is_replicate():
                replicas = mesh.get_group(axis)
            elif not placement.is_shard(0):
                raise ValueError(f"A matrix must be sharded along its first axis, and not as {parameter.placements}.")
            elif parameter.ndim == 2:
                shards = mesh.get_group(axis)
        return cls(replicas, shards)

    def at_once(self, rows: int, columns: int) -> int:
        """How many matrices of this shape to give to one call of `map`."""
        return _size(self.replicas) * _size(self.shards) * max(1, ENTRIES_AT_ONCE // (rows * columns))

    def map(self, function: Callable[[Tensor], Tensor], local: Tensor, rows: int) -> Tensor:
        """This rank's rows of `function(matrices)`, from its `local` rows of those [count, rows, columns] matrices.

        `function` must treat each matrix apart, and keep its shape and type. One rank calls it on each matrix, which
        takes two collectives among the shards and one among the replicas.
        """
        if (replicas := _size(self.replicas)) == 1:
            return self._map_in_replica(function, local, rows)
        share = math.ceil(len(local) / replicas)
        first = dist.get_rank(self.replicas) * share
        ours = self._map_in_replica(function, local[first : first + share], rows)
        results = local.new_empty(replicas * share, *local.shape[1:])
        if results.numel():  # the replicas of an empty shard are all empty
            dist.all_gather(list(results.split(share)), _padded(ours, share, local.shape[1]), self.replicas)
        return results[: len(local)]

    def _map_in_replica(self, function: Callable[[Tensor], Tensor], local: Tensor, rows: int) -> Tensor:
        if not len(local):
            return local
        if (shards := _size(self.shards)) == 1:
            return function(local)
        share, height = math.ceil(len(local) / shards), math.ceil(rows / shards)
        pieces = self._exchange(_padded(local, shards * share, height)).unflatten(0, (shards, share))
        ours = pieces.transpose(0, 1).flatten(1, 2)  # [share, shards * height, columns]
        del pieces
        if (real := len(local) - dist.get_rank(self.shards) * share) > 0:
            ours[:real, :rows] = function(ours[:real, :rows])
        results = self._exchange(ours.unflatten(1, (shards, height)).transpose(0, 1).contiguous()).flatten(0, 1)
        return results[: len(local), : local.shape[1]]

    def _exchange(self, parts: Tensor) -> Tensor:
        """Send each shard an equal part of the first axis, and return the parts that they sent."""
        dist.all_to_all_single(received := torch.empty_like(parts), parts, group=self.shards)
        return received


def _size(group: dist.ProcessGroup | None) -> int:
    return 1 if group is None else group.size()


def _padded(matrices: Tensor, count: int, rows: int) -> Tensor:
    """With zeros, since collectives take the same shape from every rank."""
    return F.pad(matrices, (0, 0, 0, rows - matrices.shape[1], 0, count - len(matrices))).contiguous()
