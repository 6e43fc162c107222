"""Differential attention."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from plugformer.components.attention.heads import merge_heads, split_heads
from plugformer.components.attention.softmax import SoftmaxAttention
from plugformer.components.precision import at_least_float32
from plugformer.registry.contracts.attention import Context, Heads, Tensors
from plugformer.registry.contracts.parts import Factory
from plugformer.registry.errors import ConfigError
from plugformer.registry.options import Count


class DifferentialAttention(SoftmaxAttention):
    """Differential attention: the difference of two softmax attention maps (Ye et al. 2025).

        out = (1 - l0) norm((softmax(q1 k1^T) - l softmax(q2 k2^T)) v)
        l = exp(a1 . b1) - exp(a2 . b2) + l0, with learned a and b, and l0 = 0.8 - 0.6 exp(-0.3 layer)

    Maps [batch, length, dim] to the same shape. Heads work in pairs, and a pair's values are two heads wide, so the
    weight matrices are those of `mha`, or with `kv_heads` of `gqa`. Positionals and modifiers see a pair as one head.
    """

    graph_safe = plain_attend = combines_outputs = True
    check_with: tuple[dict[str, object], ...] = ({}, {"kv_heads": 2})

    def __init__(
        self, dim: int, heads: int, norm: Factory, layer: int, *, kv_heads: Count | None = None, **options: Any
    ) -> None:
        for key, count in (("heads", heads), ("attention.kv_heads", kv_heads or heads)):
            if count % 2:
                raise ConfigError(f"attention=differential pairs its heads, so {key}={count} must be even.")
        super().__init__(dim, heads, kv_heads, norm, **options)
        width = self.heads.key_width
        self.heads = Heads(heads // 2, self.heads.key_value // 2, 2 * width, 2 * width, width)
        self.first_lambda = 0.8 - 0.6 * math.exp(-0.3 * layer)
        self.lambdas = nn.ParameterList(torch.empty(width).normal_(std=0.1) for _ in range(4))
        self.pair_norm = norm(2 * width)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        query = context.modify("query", _pairs(self.query(x), self.heads.query, self.query_norm), x)
        seen = self.keys_and_values(x, context)
        first, second = (
            self.mix_values(context.rotate(q), k, seen["value"], context)
            for q, k in zip(query.chunk(2, -1), seen["key"].chunk(2, -1), strict=True)
        )
        a1, b1, a2, b2 = (at_least_float32(vector) for vector in self.lambdas)
        lambda_full = (a1 * b1).sum().exp() - (a2 * b2).sum().exp() + self.first_lambda
        mixed = self.pair_norm(first - lambda_full * second) * (1 - self.first_lambda)
        out: Tensor = self.out(merge_heads(context.modify("output", mixed, x)))
        return out

    def project(self, x: Tensor, context: Context) -> Tensors:
        key = context.modify("key", _pairs(self.key(x), self.heads.key_value, self.key_norm), x)
        key = torch.cat([context.rotate(half) for half in key.chunk(2, -1)], -1)
        return {"key": key, "value": split_heads(self.value(x), self.heads.key_value)}

    def forward_flops(self, usual: float, length: int) -> float:
        """Both softmaxes multiply the double-width values, so the attention matmuls cost 1.5 times as much."""
        weights = sum(2 * weight.numel() for weight in self.parameters() if weight.ndim > 1)
        return usual + (usual - weights) / 2


def _pairs(x: Tensor, pairs: int, norm: nn.Module) -> Tensor:
    """[batch, pairs, length, two heads], with `norm` applied to each head."""
    return split_heads(norm(x.unflatten(-1, (2 * pairs, -1))).flatten(2), pairs)
