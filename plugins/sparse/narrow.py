"""Narrow strips on a CPU's fused kernel, which is faster than tiles when there is no bias to recompute."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from plugformer.components.backends.tiling import Strip, Tile
from plugformer.registry.contracts.backend import Kernel, Request

MEAN_KEYS = 512
"""Each strip's keys and mask are kept for the backward pass, which is linear only while strips are narrow."""


def serves(request: Request, strips: Sequence[Strip]) -> bool:
    tiles = [tile for strip in strips for tile in strip.tiles]
    plain = request.sight.positional is None and not request.dropout
    fits = request.device.type == "cpu" and request.heads.key_width == request.heads.value_width
    ready = all(tile.penalty is not None or not tile.masked for tile in tiles)
    return plain and fits and ready and 0 < sum(map(_width, tiles)) <= MEAN_KEYS * len(strips)


def kernel(request: Request, strips: Sequence[Strip]) -> Kernel:
    dtype = torch.promote_types(request.dtype, torch.float32)
    masks: dict[tuple[object, ...], Tensor | None] = {}
    likes = [tuple((id(tile.penalty), _width(tile)) for tile in strip.tiles) for strip in strips]
    for like, strip in zip(likes, strips, strict=True):
        if like not in masks:
            masks[like] = _mask(strip.tiles, dtype)
    ranges = [[tile.keys for tile in strip.tiles] for strip in strips]
    heights = [strip.queries.stop - strip.queries.start for strip in strips]

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        query, key, value = (t if t.stride(-1) == 1 else t.contiguous() for t in (query, key, value))
        keys, values = (Windows.apply(t, ranges) for t in (key, value))  # type: ignore[no-untyped-call]
        outs = [
            F.scaled_dot_product_attention(q, k, v, masks[like], scale=request.scale, enable_gqa=True)
            if like
            else torch.zeros_like(q)
            for q, k, v, like in zip(torch.split(query, heights, 2), keys, values, likes, strict=True)
        ]
        return torch.cat(outs, 2)

    return attend


class Windows(torch.autograd.Function):
    """Each strip's keys. Plain slicing would make a gradient as long as the whole sequence for every strip."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, ranges: list[list[slice]]) -> tuple[Tensor, ...]:
        ctx.shape, ctx.ranges = x.shape, ranges
        pieces = [[x[:, :, keys] for keys in strip or [slice(0, 0)]] for strip in ranges]
        return tuple(parts[0] if len(parts) == 1 else torch.cat(parts, 2) for parts in pieces)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        total = grads[0].new_zeros(ctx.shape)
        for strip, grad in zip(ctx.ranges, grads, strict=True):
            start = 0
            for keys in strip:
                total[:, :, keys].add_(grad[:, :, start : (start := start + keys.stop - keys.start)])
        return total, None


def _width(tile: Tile) -> int:
    return int(tile.keys.stop - tile.keys.start)


def _mask(tiles: Sequence[Tile], dtype: torch.dtype) -> Tensor | None:
    if not (penalties := [tile.penalty for tile in tiles if tile.penalty is not None]):
        return None
    rows = torch.broadcast_shapes(*(penalty.shape[:-1] for penalty in penalties))
    parts = [penalties[0].new_zeros(()) if tile.penalty is None else -tile.penalty for tile in tiles]
    return torch.cat([part.expand(*rows, _width(tile)) for part, tile in zip(parts, tiles, strict=True)], -1).to(dtype)
