"""Norms over the last dimension."""

from torch import Tensor, nn

from plugformer.registry.options import Positive


class LayerNorm(nn.LayerNorm):
    """(x - mean) / sqrt(variance + eps) * gain + bias (Ba et al. 2016)."""

    graph_safe = True

    def __init__(self, dim: int, *, eps: Positive = 1e-5, bias: bool = True) -> None:
        super().__init__(dim, eps=eps, bias=bias)


class RMSNorm(nn.RMSNorm):
    """x / sqrt(mean(x^2) + eps) * gain (Zhang and Sennrich 2019)."""

    graph_safe = True

    def __init__(self, dim: int, *, eps: Positive = 1e-5) -> None:
        super().__init__(dim, eps=eps)

    def forward(self, x: Tensor) -> Tensor:
        # Autocast hands over half-precision inputs, and the fused kernel wants the gain's type.
        return super().forward(x.to(self.weight.dtype))
