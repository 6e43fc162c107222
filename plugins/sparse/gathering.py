"""Laying chosen keys out as tiles of equal shape, each of which is one small matmul.

By query, a tile has the heads that share one query's choice, and all the keys that it chose. That suits decoding, and
blocks of single tokens. By block, the pairs of a query and a block are sorted by block, as a mixture's tokens are by
expert, and a tile has one block's keys and many queries. A query's softmax then comes in pieces, one for each block.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from plugformer.components.kernels.tiling import FEW_QUERIES
from plugformer.components.modes import readable
from plugformer.registry.contracts.backend import Request
from plugformer.registry.contracts.key_blocks import Chosen

HEIGHTS = (8, 16, 32, 64, 128)
GATHERING = 16
"""Fetching a query or a key costs about as much as this many scores."""


@dataclass(frozen=True)
class Tiles:
    """The tensors broadcast to [tiles, queries, keys]."""

    row: Tensor
    """Of the batch."""
    key_head: Tensor
    head: Tensor
    token: Tensor
    column: Tensor
    """Of each key, or -1 for none."""
    pieces: Tensor
    """[batch, heads, queries, pieces]: where each query is among the rows of all the tiles, or -1."""

    def part(self, tiles: slice | Tensor) -> "Tiles":
        return replace(self, **{name: t[tiles] for name, t in vars(self).items() if name != "pieces"})

    def visible(self, request: Request) -> Tensor:
        sight, column = request.sight, self.column.clamp(min=0)
        queries = sight.queries.map(lambda t: t.expand(request.batch, -1)[self.row, self.token])
        keys = sight.keys.map(lambda t: t.expand(request.batch, -1)[self.row, column])
        exists = self.column >= 0 if keys.mask is None else (self.column >= 0) & keys.mask
        visible = sight.allows(queries, replace(keys, mask=exists))
        assert visible is not None
        return visible


def cheapest(request: Request) -> tuple[int | None, int]:
    """The height of the best tiles by block, or None if those by query are better, and their cost in scores."""
    chosen = choice_of(request)
    batch, choosers, queries, k = chosen.blocks.shape
    heads = request.heads
    groups = max(choosers, heads.key_value)
    best, lowest = None, batch * groups * queries * k * chosen.size * (heads.query // groups + GATHERING)
    for height in HEIGHTS if queries > FEW_QUERIES else ():
        cost = _most_tiles(request, height) * (height * chosen.size + GATHERING * (height + chosen.size))
        if cost < lowest:
            best, lowest = height, cost
    return best, lowest


def pays(request: Request) -> bool:
    """Whether gathering is quicker than masking all the scores."""
    queries, keys = request.sight.queries.length, request.sight.keys.length
    seen = keys - queries // 2 if request.sight.causal else keys
    heads, (height, cost) = request.heads, cheapest(request)
    if height is not None:  # as measured on a CPU, where few of these tiles need a mask
        cost = cost * 3 // 5
    return cost < request.batch * seen * (heads.query * queries + GATHERING // 2 * heads.key_value)


def by_query(request: Request) -> Tiles:
    chosen, heads = choice_of(request), request.heads
    batch, choosers, queries, _ = chosen.blocks.shape
    groups = max(choosers, heads.key_value)
    shared = heads.query // groups
    tile = torch.arange(batch * groups * queries, device=request.device)[:, None, None]
    row, first_head = tile // (groups * queries), tile // queries % groups * shared
    blocks = chosen.blocks.expand(-1, groups, -1, -1).flatten(0, 2)
    column = chosen.columns(request.sight.keys.order)[row[:, 0], blocks].flatten(1)[:, None]
    head = first_head + torch.arange(shared, device=request.device)[:, None]
    pieces = torch.arange(batch * heads.query * queries, device=request.device).view(batch, groups, queries, shared)
    pieces = pieces.transpose(2, 3).reshape(batch, -1, queries, 1)
    return Tiles(row, first_head // (heads.query // heads.key_value), head, tile % queries, column, pieces)


def by_block(request: Request, height: int) -> Tiles:
    """Each block's last tile is filled up with repeats, whose results are not used. No shape depends on a value, except
    that a CPU leaves out the tiles that are wholly unused."""
    chosen, heads, device = choice_of(request), request.heads, request.device
    blocks = for_each_head(request)
    batch, _, queries, k = blocks.shape
    groups = batch * heads.key_value * chosen.count
    first_group = torch.arange(0, groups, chosen.count, device=device)[:, None]
    group = (blocks.reshape(batch * heads.key_value, -1) + first_group).flatten()
    group, pairs = group.masked_fill(blocks.flatten() < 0, groups).sort(stable=True)
    starts = torch.searchsorted(group, torch.arange(groups + 1, device=device))
    tiles = (starts.diff() + height - 1) // height
    ends = tiles.cumsum(0)
    shifts = (ends - tiles) * height - starts[:-1]  # from a pair's rank to its row among the tiles
    count = max(1, int(ends[-1])) if ends.is_cpu and readable(ends) else _most_tiles(request, height)

    places = torch.arange(len(pairs), device=device) + shifts[group.clamp(max=groups - 1)]
    pieces = torch.empty_like(pairs).scatter(0, pairs, places.masked_fill(group == groups, -1)).view(blocks.shape)
    group = torch.searchsorted(ends, torch.arange(count, device=device), right=True).clamp(max=groups - 1)
    ranks = torch.arange(count * height, device=device).view(count, height) - shifts[group, None]
    query = pairs[ranks.minimum(starts[group + 1, None] - 1)][..., None] // k
    group = group[:, None, None]
    row, key_head = group // (heads.key_value * chosen.count), group // chosen.count % heads.key_value
    column = chosen.columns(request.sight.keys.order)[row[..., 0], group[..., 0] % chosen.count]
    return Tiles(row, key_head, query // queries % heads.query, query % queries, column, pieces)


def for_each_head(request: Request) -> Tensor:
    """The chosen blocks, as [batch, query heads, queries, k]."""
    blocks = choice_of(request).blocks
    return blocks[:, :, None].expand(-1, -1, request.heads.query // blocks.shape[1], -1, -1).flatten(1, 2)


def choice_of(request: Request) -> Chosen:
    assert request.chosen is not None
    return request.chosen


def _most_tiles(request: Request, height: int) -> int:
    chosen = choice_of(request)
    batch, _, queries, k = chosen.blocks.shape
    return batch * (request.heads.query * queries * k // height + request.heads.key_value * chosen.count)
