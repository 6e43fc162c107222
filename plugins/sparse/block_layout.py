"""The block mask of the block-sparse path: the tiles that may hold a visible pair."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from plugformer.components.kernels.tiling import Strip, Tile, cut, penalty_of, tile_shape
from plugformer.plugins.sparse.arrangement import DOCUMENT, dilated_position, is_global, packed_position
from plugformer.registry.contracts.backend import Request
from plugformer.registry.contracts.sight import Sight, Span

KEY_BLOCK = 32
"""Keys are kept or skipped in blocks of this many."""
KEPT_PER_QUERY = 512
"""How many mask entries may be precomputed for each query, which keeps memory linear in the length."""
FAR = 1 << 62
PIECE = 4096
"""How many keys at a time an unbounded pattern is tried on."""


def occupied_strips(request: Request) -> list[Strip]:
    """For each strip of queries, the tiles of keys that it may see."""
    sight = request.sight
    height, width = tile_shape(request)
    occupied = _by_bounds(sight, height)
    if sight.pattern is not None and sight.pattern.reach() is None:
        occupied = _by_trial(sight, height, occupied)
    runs: list[list[Tile]] = [[] for _ in occupied]
    edges = F.pad(occupied, (1, 1)).diff(dim=1).nonzero().tolist()
    for (row, start), (_, stop) in zip(edges[::2], edges[1::2], strict=True):
        runs[row] += map(Tile, cut(start * KEY_BLOCK, min(stop * KEY_BLOCK, sight.keys.length), width))
    strips = [Strip(rows, tuple(run)) for rows, run in zip(cut(0, sight.queries.length, height), runs, strict=True)]
    return _with_masks(sight, strips)


def _with_masks(sight: Sight, strips: list[Strip]) -> list[Strip]:
    """Work masks out once for every layer and both directions, as far as a linear budget goes.

    Along a band each mask repeats the one before it, and is then stored once.
    """
    budget = KEPT_PER_QUERY * sight.queries.length
    done = []
    recent: dict[tuple[int, ...], tuple[Tensor, Tensor]] = {}
    for strip in strips:
        tiles = []
        for tile in strip.tiles:
            if budget <= 0:
                tiles.append(tile)
            elif (visible := sight.part(strip.queries, tile.keys).mask()) is None or visible.all():
                tiles.append(Tile(tile.keys, masked=False))
            elif visible.any():
                like = (len(tiles), *visible.shape)
                if like not in recent or not torch.equal(recent[like][0], visible):
                    recent[like] = visible, penalty_of(visible)
                    budget -= visible[0].numel()
                tiles.append(Tile(tile.keys, penalty=recent[like][1]))
        done.append(Strip(strip.queries, tuple(tiles)))
    return done


def _by_bounds(sight: Sight, height: int) -> Tensor:
    """[strips, key blocks], from the range of tokens in each. It may say true too often, but never too seldom."""
    packed = sight.queries.documents is not None and sight.keys.documents is not None
    reach = None if sight.pattern is None else sight.pattern.reach()
    if packed and sight.offset is None and reach is None and not sight.causal:
        # Cross-attention compares the caller's own ids, which may be too large for `packed_position`.
        assert sight.queries.documents is not None and sight.keys.documents is not None
        return _near(sight, height, sight.queries.documents, sight.keys.documents, 0, 0).any(0)
    anywhere = DOCUMENT // 2
    queries, keys = sight.queries, sight.keys
    ahead = 0 if sight.causal else anywhere
    furthest = queries if queries.run_ends is None else replace(queries, order=queries.run_ends)
    occupied = _near(sight, height, packed_position(furthest, packed), packed_position(keys, packed), anywhere, ahead)
    if reach is not None:
        distance = min(reach.distance, anywhere)
        positions = dilated_position(queries, reach, packed), dilated_position(keys, reach, packed)
        apart = is_global(queries, reach), is_global(keys, reach)
        close = _near(sight, height, *positions, distance, distance if sight.has_runs else min(distance, ahead), apart)
        close = close | _any(queries, apart[0], height)[:, :, None] | _any(keys, apart[1], KEY_BLOCK)[:, None]
        occupied = occupied & close
    return occupied.any(0)


def _near(
    sight: Sight,
    height: int,
    query: Tensor,
    key: Tensor,
    behind: int,
    ahead: int,
    apart: tuple[Tensor | None, Tensor | None] = (None, None),
) -> Tensor:
    """[batch, strips, key blocks]: whether some key's value may lie from `behind` below a query's to `ahead` above."""
    query_low, query_high = _range(sight.queries, query, height, apart[0])
    key_low, key_high = _range(sight.keys, key, KEY_BLOCK, apart[1])
    return (key_low[:, None] <= query_high[:, :, None] + ahead) & (key_high[:, None] >= query_low[:, :, None] - behind)


def _range(span: Span, values: Tensor, size: int, apart: Tensor | None) -> tuple[Tensor, Tensor]:
    """The least and the greatest value in each block, leaving out padding and the tokens set `apart`."""
    counts = torch.ones_like(values, dtype=torch.bool) if span.mask is None else span.mask
    if apart is not None:
        counts = counts & ~apart
    low = _blocks(torch.where(counts, values, FAR), size, FAR).amin(-1)
    return low, _blocks(torch.where(counts, values, -FAR), size, -FAR).amax(-1)


def _any(span: Span, flags: Tensor, size: int) -> Tensor:
    return _blocks(flags if span.mask is None else flags & span.mask, size, 0).any(-1)


def _blocks(values: Tensor, size: int, fill: int) -> Tensor:
    padding = values.new_full((len(values), -values.shape[1] % size), fill)
    return torch.cat([values, padding], 1).view(len(values), -1, size)


def _by_trial(sight: Sight, height: int, candidates: Tensor) -> Tensor:
    """For a pattern with no `reach`: evaluate its mask over the `candidates`, one piece at a time."""
    occupied = torch.zeros_like(candidates)
    length = sight.keys.length
    piece = min(PIECE, KEY_BLOCK * max(4, length // (4 * KEY_BLOCK)))
    wanted = _blocks(candidates, piece // KEY_BLOCK, 0).any(-1).tolist()
    for row, queries in enumerate(cut(0, sight.queries.length, height)):
        for keys, tried in zip(cut(0, length, piece), wanted[row], strict=True):
            if tried and (visible := sight.part(queries, keys).mask()) is not None:
                seen = visible.flatten(0, -2).any(0).expand(keys.stop - keys.start)
                found = _blocks(seen[None], KEY_BLOCK, 0).any(-1)[0]
                occupied[row, keys.start // KEY_BLOCK :][: len(found)] = found
    return occupied
