"""What the linear-time mixers share: their forget gate, padding, and their need of a causal stack."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from plugformer.components.weights import Linear
from plugformer.registry.errors import ConfigError


class Decay(nn.Module):
    """For each head, a step size softplus(W x + b), and the log of a decay, -rate x step (Dao and Gu 2024).

    Rates start between 1 and 16, and steps between 0.001 and 0.1, so the heads remember over many different spans.
    """

    graph_safe = True

    def __init__(self, dim: int, heads: int, bias: bool = False) -> None:
        super().__init__()
        self.step = Linear(dim, heads, bias)
        steps = torch.empty(heads).uniform_(math.log(0.001), math.log(0.1)).exp()
        self.step_bias = nn.Parameter(steps.expm1().log())
        self.log_rate = nn.Parameter(torch.empty(heads).uniform_(1, 16).log())

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The steps, [batch, heads, length], and the rates, [heads, 1], in float32 or better."""
        exact = torch.promote_types(x.dtype, torch.float32)
        return F.softplus(self.step(x).to(exact) + self.step_bias).mT, self.log_rate.to(exact).exp()[:, None]


def without_padding(x: Tensor, mask: Tensor | None) -> Tensor:
    """A mixer gives zeros at the padding, and a norm of zeros has a gradient that would overflow float16."""
    return x if mask is None else x.masked_fill(~mask[..., None], 0)


def require_causal(name: str, causal: bool) -> None:
    if not causal:
        raise ConfigError(
            f"attention={name} reads from left to right, so it cannot serve an encoder. Use architecture=decoder_only, "
            f"or decoder.attention={name} in an encoder-decoder."
        )
