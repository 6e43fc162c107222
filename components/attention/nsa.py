"""Native sparse attention (NSA)."""

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from plugformer.components.attention.heads import merge_heads, split_heads
from plugformer.components.attention.softmax import SoftmaxAttention
from plugformer.components.kernels.dense_attention import masked_softmax
from plugformer.components.precision import at_least_float32
from plugformer.components.weights import Linear
from plugformer.registry.contracts.attention import Context
from plugformer.registry.contracts.parts import Factory
from plugformer.registry.errors import ConfigError
from plugformer.registry.options import Count


class NativeSparse(SoftmaxAttention):
    """Native sparse attention (NSA): three cheap attentions, each with a sigmoid gate for each head (Yuan et al. 2025).

    The first attends to the means of the keys and values in each earlier block. The second attends to the query's own
    block and the `blocks` - 1 on which the first puts most weight, summed over the heads that share a key head. The
    third attends to the last `window` tokens. Maps [batch, length, dim] to the same shape.

    Unlike the paper's, the branches share their keys and values, the pooling is not learned, and no block but a query's
    own is always chosen. `modifiers.sinks` acts on the last two branches.
    """

    uses = frozenset({"rotation"})
    modifiable = frozenset({"query", "key", "value", "output"})  # a pooled block has no position to score
    graph_safe = keeps_all_keys = combines_outputs = True
    check_with = ({"block_size": 3, "blocks": 2, "window": 5}, {"block_size": 8, "blocks": 3, "kv_heads": 2})

    def __init__(
        self,
        dim: int,
        heads: int,
        norm: Factory,
        causal: bool,
        *,
        block_size: Count = 64,
        blocks: Count = 16,
        window: Count = 512,
        kv_heads: Count = 1,
        **options: Any,
    ) -> None:
        if not causal:
            raise ConfigError("attention=nsa chooses among earlier blocks, so it needs a causal stack.")
        super().__init__(dim, heads, kv_heads, norm, **options)
        self.block_size, self.blocks, self.window = block_size, blocks, window
        self.gates = Linear(dim, 3 * heads)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        query = self.query_norm(split_heads(self.query(x), self.heads.query))
        query = context.rotate(context.modify("query", query, x))
        seen, blocks = self.keys_and_values(x, context), context.key_blocks(self.block_size)
        key, value, group = seen["key"], seen["value"], self.heads.query // self.heads.key_value
        scale, dropout = self.scale or self.heads.key_width**-0.5, self.dropout if self.training else 0.0
        attend = partial(context.attend, query, key, value, scale=scale, dropout=dropout, key_blocks=blocks)

        keys, values = (blocks.mean(tensor).repeat_interleave(group, 1) for tensor in (key, value))
        scores = at_least_float32(query @ keys.mT)
        weights = masked_softmax((scale * self.parametrized_scale * scores).masked_fill(~blocks.earlier, -torch.inf))
        pooled = F.dropout(weights, dropout).to(values.dtype) @ values

        best = blocks.best(self.blocks - 1, lambda weights: weights.unflatten(1, (-1, group)).sum(2), weights)
        selected = attend(chosen=torch.cat([blocks.own.expand(*best.shape[:3], 1), best], -1))

        tokens, window = context.key_blocks(1), self.window
        back = torch.arange(min(blocks.count, 1 + math.ceil((window - 1) / self.block_size)), device=x.device)
        nearby = attend(
            chosen=(blocks.own - back).clamp(min=-1),
            score_mod=lambda score, query, key: torch.where(query["token"] - key["token"] < window, score, -torch.inf),
            query_data={"token": tokens.own[..., 0]},
            key_data={"token": tokens.of_keys[:, None]},
        )

        gates = split_heads(self.gates(x), self.heads.query).sigmoid()
        mixed = gates[..., :1] * pooled + gates[..., 1:2] * selected + gates[..., 2:] * nearby
        out: Tensor = self.out(merge_heads(context.modify("output", mixed, x)))
        return out

    def forward_flops(self, usual: float, length: int) -> float:
        """Each head also attends to every pooled block."""
        return usual + 4 * self.heads.query * self.heads.key_width * math.ceil(length / self.block_size)
