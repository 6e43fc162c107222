"""Sliding window attention on a CPU: each strip of queries goes through fused SDPA with only the keys that it sees.

That is faster than tiled attention when there is no bias to recompute.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from plugformer.components.kernels.tiling import Strip, Tile
from plugformer.registry.contracts.backend import Kernel, Request

MEAN_KEYS = 512
"""The most keys per strip, on average. Each strip's keys and mask are saved for backward, so more is too costly."""
GROUP = 8
"""Strips whose gradients are held at once."""


def serves(request: Request, strips: Sequence[Strip]) -> bool:
    tiles = [tile for strip in strips for tile in strip.tiles]
    plain = request.sight.positional is None and not request.dropout and not request.extras
    fits = request.device.type == "cpu" and request.heads.key_width == request.heads.value_width
    ready = all(tile.penalty is not None or not tile.masked for tile in tiles)
    return plain and fits and ready and 0 < sum(map(_width, tiles)) <= MEAN_KEYS * len(strips)


def kernel(request: Request, strips: Sequence[Strip]) -> Kernel:
    dtype = torch.promote_types(request.dtype, torch.float32)
    masks: dict[tuple[object, ...], Tensor | None] = {}
    # Strips with the same penalties at the same widths share a mask. One with no tiles sees no key.
    mask_keys = [tuple((id(tile.penalty), _width(tile)) for tile in strip.tiles) for strip in strips]
    for mask_key, strip in zip(mask_keys, strips, strict=True):
        if mask_key not in masks:
            masks[mask_key] = _mask(strip.tiles, dtype)
    groups = [slice(first, first + GROUP) for first in range(0, len(strips), GROUP)]
    key_ranges = [[tile.keys for tile in strip.tiles] for strip in strips]
    ranges = ([[strip.queries] for strip in strips], key_ranges, key_ranges)
    fused = partial(F.scaled_dot_product_attention, scale=request.scale, enable_gqa=True)

    def attend(*tensors: Tensor) -> Tensor:
        sources = [Windowed(t if t.stride(-1) == 1 else t.contiguous()) for t in tensors]
        outs = []
        for group in groups:
            parts = (source.windows(spans[group]) for source, spans in zip(sources, ranges, strict=True))
            for query, key, value, mask_key in zip(*parts, mask_keys[group], strict=True):
                outs.append(fused(query, key, value, masks[mask_key]) if mask_key else torch.zeros_like(query))
        return torch.cat(outs, 2)

    return attend


def _width(tile: Tile) -> int:
    return int(tile.keys.stop - tile.keys.start)


def _mask(tiles: Sequence[Tile], dtype: torch.dtype) -> Tensor | None:
    if not (penalties := [tile.penalty for tile in tiles if tile.penalty is not None]):
        return None
    rows = torch.broadcast_shapes(*(penalty.shape[:-1] for penalty in penalties))
    parts = [penalties[0].new_zeros(()) if tile.penalty is None else -tile.penalty for tile in tiles]
    return torch.cat([part.expand(*rows, _width(tile)) for part, tile in zip(parts, tiles, strict=True)], -1).to(dtype)


Window = Sequence[slice]
"""Ranges along the length axis, to be read as one."""


class Windowed:
    """Many windows on one [batch, heads, length, width] tensor, with their gradients summed as they arrive.

    Plain slicing would make a gradient as long as the whole sequence for every window.
    """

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
