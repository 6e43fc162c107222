"""Noticing the work that a tape would get wrong."""

from collections.abc import Sequence
from typing import Any

import torch

from plugformer.components.torch_internals import DispatchMode

BY_VALUES = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
UNTAGGED = {
    f"aten::{name}"
    for name in ("is_nonzero", "item", "where", "nonzero_numpy", "argwhere", "repeat_interleave.self_Tensor")
}
"""In inference mode these arrive whole, and not as the tagged operators that they are made of."""


class TraceGuard(DispatchMode):
    """Sees every operator, where a tape sees only calls from Python. TorchScript and extensions make no such calls."""

    expecting = False
    """Whether a call that the tape records is under way."""
    violated = False
    """Whether an operator ran outside any such call, or let values decide a shape or a Python number."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        self.violated |= reads_values(func, args) or not self.expecting
        return func(*args, **(kwargs or {}))


def reads_values(func: Any, args: Sequence[Any]) -> bool:
    """Whether an operator lets values decide a shape or a Python number."""
    if func is torch.ops.aten.index.Tensor:  # it is tagged for the sake of masks alone
        return by_mask(args[1])
    return not BY_VALUES.isdisjoint(func.tags) or func.name() in UNTAGGED


def by_mask(indices: Sequence[torch.Tensor | None]) -> bool:
    return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in indices)
