"""Keys chosen by the data: the blocks that a query may choose among, and its choice as a backend gets it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor


class KeyBlocks(ABC):
    """The keys in view, cut within each document into blocks of `size` real tokens. `Context.key_blocks` makes one.

    Each row numbers its blocks from 0, oldest first. A row that has fewer than `count` leaves the last ones empty.
    """

    size: int
    count: int
    own: Tensor
    """[batch, 1, queries, 1]: the number of the block that holds each query."""
    of_keys: Tensor
    """[batch, keys]: the number of the block that holds each key, or -1 for padding."""

    @property
    @abstractmethod
    def earlier(self) -> Tensor:
        """[batch, 1, queries, blocks]: true at the blocks before a query's own, in its document."""

    @abstractmethod
    def mean(self, key: Tensor) -> Tensor:
        """Mean pooling, from [batch, heads, keys, width] to [batch, heads, blocks, width]. An empty block gives zeros.

        A query's own block also holds later tokens, so a causal layer may read the means of `earlier` blocks only.
        """

    @abstractmethod
    def best(self, k: int, score: Callable[..., Tensor], *per_query: Tensor, with_own: bool = False) -> Tensor:
        """Top-k selection: each query's highest-scoring `earlier` blocks, as [batch, heads, queries, at most k].

        `score(*per_query)` gives [batch, heads, queries, blocks] from tensors that are [batch, heads, queries, width].
        It is called on a range of the queries at a time, without gradients or autocast. Of equal scores the older
        block wins, so that a cached pass chooses as a full one does. A query with too few candidates gets -1 for the
        rest. `with_own` makes its own block a candidate too.
        """


@dataclass(frozen=True)
class Chosen:
    """The blocks of keys that each query has chosen. It sees those of their keys that the `Sight` allows."""

    blocks: Tensor
    """[batch, query heads or key heads or 1, queries, k]: block numbers, or -1 for none. No number is repeated."""
    of_keys: Tensor
    """[batch, keys]: each key's block, or -1 for padding. Its place within that block is its `order` modulo `size`."""
    size: int
    """The most keys in a block."""
    count: int
    """Every block's number is below this."""

    def part(self, queries: slice, keys: slice) -> "Chosen":
        """The same choice for one tile: a range of the queries and of the keys."""
        return replace(self, blocks=self.blocks[:, :, queries], of_keys=self.of_keys[:, keys])

    def mask(self, heads: int) -> Tensor:
        """The dense mask, true at the keys of chosen blocks, as [batch, `heads` or 1, queries, keys]."""
        # Counting from the first block among these keys keeps the table as narrow as a tile.
        width, padding = self.of_keys.shape[1], self.of_keys < 0
        first = self.of_keys.masked_fill(padding, self.count).amin(1, keepdim=True)
        blocks = self.blocks - first[:, None, None]
        table = torch.zeros(*blocks.shape[:3], width + 2, dtype=torch.bool, device=blocks.device)
        table = table.scatter(3, blocks.masked_fill((blocks < 0) | (blocks >= width), width), True)
        of_keys = (self.of_keys - first).masked_fill(padding, width + 1)
        mask = table.gather(3, of_keys[:, None, None].expand(*blocks.shape[:3], -1))
        return mask if mask.shape[1] in (1, heads) else mask.repeat_interleave(heads // mask.shape[1], 1)

    def columns(self, order: Tensor) -> Tensor:
        """[batch, blocks + 1, size]: where each block's keys lie, from the keys' `order`, and -1 where it has no more.

        The extra block is empty, so that indexing by -1 finds no key.
        """
        batch, keys = self.of_keys.shape
        spare = (self.count + 1) * self.size
        places = (self.of_keys * self.size + order % self.size).masked_fill(self.of_keys < 0, spare)
        columns = torch.arange(keys, device=order.device).expand(batch, -1)
        table = places.new_full((batch, spare + 1), -1).scatter(1, places, columns)
        return table[:, :spare].reshape(batch, -1, self.size)
