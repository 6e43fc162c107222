"""Activations. Each is elementwise on [..., hidden].

A gated linear unit (GLU) sets `gated = True`, and takes a gate and a value of the same shape.
"""

import torch.nn.functional as F
from torch import Tensor, nn

from plugformer.registry.options import Positive


class ReLU(nn.Module):
    """ReLU: max(x, 0)."""

    graph_safe = True

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(x)


class SquaredReLU(nn.Module):
    """Squared ReLU: max(x, 0)^2 (Primer, So et al. 2021)."""

    graph_safe = True

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(x).square()


class GELU(nn.Module):
    """GELU: x Phi(x), where Phi is the normal distribution's CDF (Hendrycks and Gimpel 2016)."""

    graph_safe = True

    def forward(self, x: Tensor) -> Tensor:
        return F.gelu(x)


class TanhGELU(nn.Module):
    """GELU's tanh approximation, as in GPT-2: x (1 + tanh(sqrt(2 / pi) (x + 0.044715 x^3))) / 2."""

    graph_safe = True

    def forward(self, x: Tensor) -> Tensor:
        return F.gelu(x, approximate="tanh")


class SiLU(nn.Module):
    """SiLU, also called Swish: x sigmoid(x) (Elfwing et al. 2017)."""

    graph_safe = True

    def forward(self, x: Tensor) -> Tensor:
        return F.silu(x)


class SwiGLU(nn.Module):
    """SwiGLU: silu(gate) * value (Shazeer 2020)."""

    graph_safe = True
    gated = True

    def forward(self, gate: Tensor, value: Tensor) -> Tensor:
        return F.silu(gate) * value


class GeGLU(nn.Module):
    """GeGLU: gelu(gate) * value (Shazeer 2020). `tanh` selects GELU's tanh approximation, as in T5 1.1."""

    graph_safe = True
    gated = True

    def __init__(self, *, tanh: bool = False) -> None:
        super().__init__()
        self.approximate = "tanh" if tanh else "none"

    def forward(self, gate: Tensor, value: Tensor) -> Tensor:
        return F.gelu(gate, approximate=self.approximate) * value


class ClampedSwiGLU(nn.Module):
    """SwiGLU with clamped inputs: g sigmoid(alpha g) (v + 1) (gpt-oss, 2025).

    The gate g is clamped to at most `limit`, and the value v to between -`limit` and `limit`.
    """

    graph_safe = True
    gated = True

    def __init__(self, *, alpha: Positive = 1.702, limit: Positive = 7.0) -> None:
        super().__init__()
        self.alpha, self.limit = alpha, limit

    def forward(self, gate: Tensor, value: Tensor) -> Tensor:
        gate = gate.clamp(max=self.limit)
        return gate * (self.alpha * gate).sigmoid() * (value.clamp(-self.limit, self.limit) + 1)
