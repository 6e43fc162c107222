"""Narrow strips on a CPU's fused kernel, which is faster than tiles when there is no bias to recompute."""

from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from plugformer.components.kernels.tiling import Strip, Tile
from plugformer.plugins.sparse.windows import Windowed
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
    likes = [tuple((id(tile.penalty), _width(tile)) for tile in strip.tiles) for strip in strips]
    for like, strip in zip(likes, strips, strict=True):
        if like not in masks:
            masks[like] = _mask(strip.tiles, dtype)
    groups = [slice(first, first + GROUP) for first in range(0, len(strips), GROUP)]
    key_ranges = [[tile.keys for tile in strip.tiles] for strip in strips]
    ranges = ([[strip.queries] for strip in strips], key_ranges, key_ranges)
    fused = partial(F.scaled_dot_product_attention, scale=request.scale, enable_gqa=True)

    def attend(*tensors: Tensor) -> Tensor:
        sources, outs = [Windowed(t if t.stride(-1) == 1 else t.contiguous()) for t in tensors], []
        for group in groups:
            parts = (source.windows(its[group]) for source, its in zip(sources, ranges, strict=True))
            for query, key, value, like in zip(*parts, likes[group], strict=True):
                outs.append(fused(query, key, value, masks[like]) if like else torch.zeros_like(query))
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
