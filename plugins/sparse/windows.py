"""Many windows on one long tensor, with their gradients summed in one place as they arrive.

Plain slicing would make a gradient as long as the whole sequence for every window.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

Window = Sequence[slice]
"""Ranges along the length axis, to be read as one."""


class Windowed:
    """A [batch, heads, length, width] tensor to take windows from."""

    def __init__(self, x: Tensor) -> None:
        self.x = x.detach()
        self.total: list[Tensor] = []
        """The gradient so far, during a backward pass."""
        self.link = Gather.apply(x, self.total)  # type: ignore[no-untyped-call]

    def windows(self, windows: Sequence[Window]) -> tuple[Tensor, ...]:
        taken: tuple[Tensor, ...] = Take.apply(self.link, self.x, self.total, windows)  # type: ignore[no-untyped-call]
        return taken


class Gather(torch.autograd.Function):
    """Passes the summed gradient on to the long tensor.

    Its output is a dummy scalar that every window depends on, so autograd runs this after all the windows.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, total: list[Tensor]) -> Tensor:
        ctx.total = total
        return x.new_zeros(())

    @staticmethod
    def backward(ctx: Any, link: Tensor) -> tuple[Tensor | None, None]:
        return ctx.total.pop() if ctx.total else None, None


class Take(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, link: Tensor, x: Tensor, total: list[Tensor], windows: Sequence[Window]
    ) -> tuple[Tensor, ...]:
        ctx.shape, ctx.total, ctx.windows = x.shape, total, windows
        pieces = [[x[:, :, span] for span in window or [slice(0, 0)]] for window in windows]
        return tuple(parts[0] if len(parts) == 1 else torch.cat(parts, 2) for parts in pieces)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None, None]:
        if not ctx.total:
            ctx.total.append(grads[0].new_zeros(ctx.shape))
        for window, grad in zip(ctx.windows, grads, strict=True):
            start = 0
            for span in window:
                stop = start + span.stop - span.start
                ctx.total[0][:, :, span].add_(grad[:, :, start:stop])
                start = stop
        return grads[0].new_zeros(()), None, None, None
