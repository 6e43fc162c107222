"""Chosen keys through FlexAttention.

Neighbouring queries choose different blocks, so a block mask over them would skip next to nothing. Here each pair of a
query and a block that it chose is a query of its own, and each head's pairs are sorted by block. A tile of them then
needs few tiles of keys. Each query's pieces are merged by their log-sum-exps.
"""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from plugformer.plugins.sparse import flex
from plugformer.plugins.sparse.chosen import merged
from plugformer.plugins.sparse.gathering import choice_of, for_each_head
from plugformer.registry.contracts.backend import Kernel, Request

TILE = 128
SMALLEST_BLOCK = 16
"""Smaller blocks would fill too little of a tile, and be too many for a copy of the query each."""


def kernel(request: Request) -> Kernel:
    choices = for_each_head(request)
    blocks, pairs = choices.flatten(2).sort(stable=True)
    tokens = pairs // choices.shape[3]
    ranks = pairs.argsort()
    mask = _block_mask(request, blocks, tokens)
    in_pieces = flex.kernel(replace(request, return_lse=True), mask, flex.tabulates(request), tokens)

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Any:
        outs, lses = in_pieces(query.take_along_dim(tokens[..., None], 2), key, value)
        outs = outs.take_along_dim(ranks[..., None], 2).view(*choices.shape, -1)
        return merged(request, outs, lses.gather(2, ranks).view(choices.shape))

    return attend


def _block_mask(request: Request, blocks: Tensor, tokens: Tensor) -> BlockMask:
    """`blocks` and `tokens` are each pair's, as [batch, heads, pairs]."""
    chosen, keys = choice_of(request), request.sight.keys
    visible, of_keys = flex.mask_function(request.sight), chosen.of_keys.clone(memory_format=torch.contiguous_format)

    def mask(row: Tensor, head: Tensor, pair: Tensor, key: Tensor) -> Tensor:
        return (blocks[row, head, pair] == of_keys[row, key]) & visible(row, head, tokens[row, head, pair], key)

    rows = torch.arange(request.batch, device=request.device)[:, None, None, None]
    tiles = F.pad(blocks, (0, -blocks.shape[2] % TILE), value=-1).unflatten(2, (-1, TILE))
    columns, key_tiles = chosen.columns(keys.order), (keys.length + TILE - 1) // TILE
    first = columns.masked_fill(columns < 0, keys.length).amin(2)[rows, tiles].amin(3) // TILE
    last = columns.amax(2)[rows, tiles].amax(3) // TILE
    indices = (first[..., None] + torch.arange(key_tiles, device=request.device)) % key_tiles
    counts, lengths = (last - first + 1).clamp(min=0), (blocks.shape[2], keys.length)
    made: BlockMask = BlockMask.from_kv_blocks(
        counts.int(), indices.int(), BLOCK_SIZE=TILE, mask_mod=mask, seq_lengths=lengths
    )
    return made
