"""The position-wise feed-forward layer."""

import math

import torch
from torch import Tensor, nn

from plugformer.components.weights import Linear
from plugformer.registry.contracts.attention import Context
from plugformer.registry.contracts.parts import Factory, FeedForward
from plugformer.registry.options import Count, Positive, Rate


def hidden_width(dim: int, ratio: float, gated: bool) -> int:
    if not gated:
        return max(1, round(ratio * dim))
    # Two thirds of the width, in units of 8. The inner rounding keeps floating-point error from adding a unit.
    return 8 * math.ceil(round(ratio * dim / 12, 6))


class MLP(FeedForward):
    """Position-wise MLP (FFN): down(f(up(x))), or down(f(gate(x), up(x))) with a gated activation.

    Maps [batch, length, dim] to the same shape (Vaswani et al. 2017). The hidden width is `ratio` x dim. A gated
    activation gets two thirds of that, rounded up to a multiple of 8, so that the parameter count stays about the same
    (Shazeer 2020). `hidden` sets the width directly.
    """

    graph_safe = True
    alternatives = ("ratio", "hidden")

    def __init__(
        self,
        dim: int,
        activation: Factory,
        gated: bool,
        *,
        ratio: Positive = 4.0,
        hidden: Count | None = None,
        bias: bool = False,
        dropout: Rate = 0.0,
    ) -> None:
        super().__init__()
        hidden = hidden or hidden_width(dim, ratio, gated)
        self.gate = Linear(dim, hidden, bias) if gated else None
        self.up = Linear(dim, hidden, bias)
        self.activation = activation(hidden)
        self.dropout = nn.Dropout(dropout)
        self.down = Linear(hidden, dim, bias, role="residual")

    def forward(self, x: Tensor, context: Context | None = None) -> Tensor:
        hidden = self.activation(self.up(x)) if self.gate is None else self.activation(self.gate(x), self.up(x))
        out: Tensor = self.down(self.dropout(hidden))
        return out


class NoFeedForward(FeedForward):
    """No feed-forward layer, so that each layer is its token mixer alone, as in Mamba."""

    graph_safe = absent = True

    def forward(self, x: Tensor, context: Context | None = None) -> Tensor:
        return torch.zeros_like(x)
