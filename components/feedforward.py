"""The position-wise feed-forward layer."""

import math

import torch
from torch import Tensor, nn

from plugformer.components.weights import Linear
from plugformer.registry.contracts.attention import Context
from plugformer.registry.contracts.parts import Factory, FeedForward
from plugformer.registry.options import Count, Positive, Rate


def hidden_width(dim: int, ratio: float, gated: bool) -> int:
    return 8 * math.ceil(round(ratio * dim / 12, 6)) if gated else max(1, round(ratio * dim))


class MLP(FeedForward):
    """down(f(up(x))), or down(f(gate(x), up(x))) with a gated activation.

    The hidden width is `ratio` x dim. A gated activation gets two thirds of that, rounded up to 8, so that the
    parameter count stays level (Shazeer 2020). `hidden` sets the width outright.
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
    """Nothing, so that each layer is its mixer alone, as in Mamba."""

    graph_safe = absent = True

    def forward(self, x: Tensor, context: Context | None = None) -> Tensor:
        return torch.zeros_like(x)
