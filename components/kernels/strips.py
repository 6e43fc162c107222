"""Attention for one strip of queries at a time, recomputed in the backward pass, so that memory stays linear."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from plugformer.components.kernels.tiling import Bounds
from plugformer.components.snapshot import Snapshot
from plugformer.components.torch_internals import transformed
from plugformer.registry.contracts.backend import Kernel, Request

Planner = Callable[[Request], Kernel]


def by_strips(
    plan: Planner, request: Request, strips: Sequence[Bounds], query: Tensor, key: Tensor, value: Tensor
) -> Any:
    """Each strip is a request of its own. `torch.func` allows no recomputing, so a gradient there keeps them all."""
    outs = []
    options: dict[str, Any] = {}
    compiling = torch.compiler.is_compiling()
    recomputes = request.gradients and (compiling or not transformed())
    if recomputes and not compiling:
        snapshot = Snapshot(request.sight.positional, request.owner)
        options["context_fn"] = lambda: (nullcontext(), snapshot)
    for first, last, start, stop in strips:
        attend = partial(_attend, plan, request.part(slice(first, last), slice(start, stop)))
        parts = query[:, :, first:last], key[:, :, start:stop], value[:, :, start:stop]
        outs.append(checkpoint(attend, *parts, use_reentrant=False, **options) if recomputes else attend(*parts))
    if request.return_lse:
        return torch.cat([out for out, _ in outs], 2), torch.cat([lse for _, lse in outs], 2)
    return torch.cat(outs, 2)


def _attend(plan: Planner, part: Request, query: Tensor, key: Tensor, value: Tensor) -> Any:
    """The plan is recomputed too, since it may hold the strip's mask."""
    return plan(part)(query, key, value)
