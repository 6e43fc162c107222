"""Mamba-2."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from plugformer.components.attention.gates import Decay, require_causal, without_padding
from plugformer.components.attention.heads import head_width, merge_heads, split_heads
from plugformer.components.kernels.elementwise import silu_gate
from plugformer.components.sequence_ops import CausalConv
from plugformer.components.weights import Linear
from plugformer.registry.contracts.attention import Attention, Context, Shapes
from plugformer.registry.contracts.optional import Float32
from plugformer.registry.contracts.parts import Factory
from plugformer.registry.errors import ConfigError
from plugformer.registry.options import Count, NonNegative, Positive


class Mamba2(Attention):
    """A linear-time mixer: a state-space model whose step size depends on the token (Dao and Gu 2024).

    The paper's C, B and x are q, k and v here. They pass a convolution over `conv_size` tokens and SiLU. Per token,
    S = exp(-rate step) S + step k v^T, and the output is out(norm((S^T q + skip v) silu(gate(x)))). The values are
    `expand` x dim wide in all, or `head_dim` in each head. The heads form `groups`, each with its own norm and its
    own q and k of `state_dim`. Steps are kept between `min_step` and `max_step`. `kernel` names a `scan`.
    """

    uses = frozenset()
    graph_safe = plain_attend = True
    training_only = ("scan_kernel",)
    alternatives = ("expand", "head_dim")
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
        conv_size: Count = 4,
        conv_bias: bool = True,
        bias: bool = False,
        min_step: NonNegative = 0.0,
        max_step: Positive | None = None,
        kernel: str = "auto",
    ) -> None:
        super().__init__()
        require_causal("mamba2", causal)
        if heads % groups:
            raise ConfigError(f"attention.groups={groups} does not divide heads={heads}.")
        if max_step is not None and max_step <= min_step:
            raise ConfigError(f"attention.max_step={max_step} must be above attention.min_step={min_step}.")
        self.key_heads, self.value_heads = groups, heads
        self.key_width, self.value_width = state_dim, head_dim or head_width(expand * dim, heads)
        self.min_step, self.max_step, self.scan_kernel = min_step, max_step, kernel
        keys, values = groups * state_dim, heads * self.value_width
        self.query, self.key, self.value = Linear(dim, keys, bias), Linear(dim, keys, bias), Linear(dim, values, bias)
        widths = {"query": keys, "key": keys, "value": values}
        self.convs = nn.ModuleDict({name: CausalConv(width, conv_size, conv_bias) for name, width in widths.items()})
        self.decay = Decay(dim, heads, bias)
        self.skip = nn.Parameter(torch.ones(heads))
        self.gate = Linear(dim, values, bias)
        self.norms = nn.ModuleList(norm(values // groups) for _ in range(groups))
        self.out = Linear(values, dim, bias, role="residual")
        self.extra_flops = 4 * state_dim * values  # the write and S^T q

    def state(self) -> Shapes:
        return {"matrix": Float32([self.value_heads, self.key_width, self.value_width])}

    def forward(self, x: Tensor, context: Context) -> Tensor:
        query = split_heads(F.silu(self.convs["query"](self.query(x), context)), self.key_heads)
        key = split_heads(F.silu(self.convs["key"](self.key(x), context)), self.key_heads)
        value = split_heads(F.silu(self.convs["value"](self.value(x), context)), self.value_heads)
        step, rate = self.decay(x)
        step, state = step.clamp(self.min_step, self.max_step), context.load()["matrix"]
        mixed, state = context.scan(query, key, value * step[..., None], -rate * step, state)
        context.store(matrix=state)
        gated = silu_gate(self.gate(x), merge_heads(mixed.to(value.dtype) + self.skip[:, None, None] * value))
        normed = [norm(group) for norm, group in zip(self.norms, gated.chunk(self.key_heads, -1), strict=True)]
        out: Tensor = self.out(without_padding(torch.cat(normed, -1), context.mask))
        return out
