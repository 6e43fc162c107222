"""Mamba-2."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from plugformer.components.attention.heads import head_width, merge_heads, split_heads
from plugformer.components.attention.linear_time import ScanMixer, require_causal, without_padding
from plugformer.components.weights import Linear
from plugformer.registry.contracts.attention import Context
from plugformer.registry.contracts.parts import Factory
from plugformer.registry.errors import ConfigError
from plugformer.registry.options import Count, NonNegative, Positive


class Mamba2(ScanMixer):
    """Mamba-2: a selective state-space model (SSM), whose step size depends on the token (Dao and Gu 2024).

    The paper's C, B and x are q, k and v here. They pass a causal convolution over `conv_size` tokens and SiLU.
    Per token:

        S = exp(-decay_rate step) S + step k v^T
        y = out(norm((S^T q + skip v) silu(gate(x))))

    Maps [batch, length, dim] to the same shape. The state S is [batch, heads, state_dim, head_dim]. The values are
    `expand` x dim wide in all, or `head_dim` in each head. The heads form `groups`, or groups of `group_size`, each
    with its own norm, q and k. Steps are clamped between `min_step` and `max_step`. `kernel` names a `scan`.
    """

    graph_safe = plain_attend = True
    alternatives = (("expand", "head_dim"), ("groups", "group_size"))
    check_with = ({"state_dim": 8}, {"state_dim": 5, "groups": 2, "head_dim": 6, "conv_size": 2})

    def __init__(
        self,
        dim: int,
        heads: int,
        causal: bool,
        norm: Factory,
        *,
        expand: Count = 2,
        head_dim: Count | None = None,
        state_dim: Count = 64,
        groups: Count = 1,
        group_size: Count | None = None,
        conv_size: Count = 4,
        conv_bias: bool = True,
        bias: bool = False,
        min_step: NonNegative = 0.0,
        max_step: Positive | None = None,
        kernel: str = "auto",
    ) -> None:
        require_causal("mamba2", causal)
        if group_size is not None:
            if heads > group_size and heads % group_size:
                raise ConfigError(
                    f"attention.group_size={group_size} does not divide heads={heads}. Set attention.groups instead."
                )
            groups = max(1, heads // group_size)
        if heads % groups:
            raise ConfigError(f"attention.groups={groups} does not divide heads={heads}.")
        if max_step is not None and max_step <= min_step:
            raise ConfigError(f"attention.max_step={max_step} must be above attention.min_step={min_step}.")
        super().__init__(
            dim,
            key_heads=groups,
            key_width=state_dim,
            value_heads=heads,
            value_width=head_dim or head_width(expand * dim, heads),
            conv_size=conv_size,
            kernel=kernel,
            conv_bias=conv_bias,
            bias=bias,
        )
        self.min_step, self.max_step, values = min_step, max_step, self.value.out_features
        self.skip = nn.Parameter(torch.ones(heads))
        self.gate = Linear(dim, values, bias)
        self.norms = nn.ModuleList(norm(values // groups) for _ in range(groups))
        self.out = Linear(values, dim, bias, role="residual")
        self.extra_flops = 4 * state_dim * values  # the write and S^T q

    def forward(self, x: Tensor, context: Context) -> Tensor:
        query = split_heads(self.convolved("query", x, context), self.key_heads)
        key = split_heads(self.convolved("key", x, context), self.key_heads)
        value = split_heads(self.convolved("value", x, context), self.value_heads)
        step, decay_rate = self.decay(x)
        step = step.clamp(self.min_step, self.max_step)
        state = context.load()["matrix"]
        mixed, state = context.scan(query, key, value * step[..., None], -decay_rate * step, state)
        context.store(matrix=state)
        gated = F.silu(self.gate(x)) * merge_heads(mixed.to(value.dtype) + self.skip[:, None, None] * value)
        normed = [norm(group) for norm, group in zip(self.norms, gated.chunk(self.key_heads, -1), strict=True)]
        out: Tensor = self.out(without_padding(torch.cat(normed, -1), context.mask))
        return out
