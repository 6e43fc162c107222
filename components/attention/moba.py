"""Mixture of block attention (MoBA)."""

import math
from typing import Any

import torch
from torch import Tensor

from plugformer.components.attention.softmax import SoftmaxAttention
from plugformer.components.precision import at_least_float32
from plugformer.registry.contracts.attention import Context
from plugformer.registry.contracts.parts import Factory
from plugformer.registry.errors import ConfigError
from plugformer.registry.options import Count


class MoBA(SoftmaxAttention):
    """Mixture of block attention (MoBA): each query head attends to a few blocks of keys (Lu et al. 2025).

    A block's score is q . mean(its keys). A query sees its own block and the best `blocks` - 1 earlier ones, in one
    softmax. Maps [batch, length, dim] to the same shape, with the weights of `mha`, or of `gqa` if `kv_heads` is set.
    """

    uses = frozenset({"pattern", "bias", "rotation"})
    graph_safe = keeps_all_keys = True
    check_with = ({"block_size": 3, "blocks": 2}, {"block_size": 8, "blocks": 3, "kv_heads": 1})

    def __init__(
        self,
        dim: int,
        heads: int,
        norm: Factory,
        causal: bool,
        *,
        block_size: Count = 64,
        blocks: Count = 8,
        kv_heads: Count | None = None,
        **options: Any,
    ) -> None:
        if not causal:
            raise ConfigError("attention=moba chooses among earlier blocks, so it needs a causal stack.")
        super().__init__(dim, heads, kv_heads, norm, **options)
        self.block_size, self.blocks = block_size, blocks

    def mix_values(self, query: Tensor, key: Tensor, value: Tensor, context: Context) -> Tensor:
        blocks, group = context.key_blocks(self.block_size), self.heads.query // self.heads.key_value
        means = blocks.mean(at_least_float32(key.detach())).repeat_interleave(group, 1)
        best = blocks.best(self.blocks - 1, lambda query: query.to(means.dtype) @ means.mT, query)
        chosen = torch.cat([blocks.own.expand(*query.shape[:3], 1), best], -1)
        dropout = self.dropout if self.training else 0.0
        mixed: Tensor = context.attend(
            query, key, value, scale=self.scale, dropout=dropout, key_blocks=blocks, chosen=chosen
        )
        return mixed

    def forward_flops(self, usual: float, length: int) -> float:
        """Each head also scores every block."""
        return usual + 2 * self.heads.query * self.heads.key_width * math.ceil(length / self.block_size)
