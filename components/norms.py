"""Norms over the last dimension of [..., dim]. Their `weight` and `bias` are [dim]."""

from torch import Tensor, nn

from plugformer.registry.options import Positive


class LayerNorm(nn.LayerNorm):
    """LayerNorm: (x - mean) / sqrt(variance + eps) * weight + bias (Ba et al. 2016)."""

    graph_safe = True

    def __init__(self, dim: int, *, eps: Positive = 1e-5, bias: bool = True) -> None:
        super().__init__(dim, eps=eps, bias=bias)


class RMSNorm(nn.RMSNorm):
    """RMSNorm: x / sqrt(mean(x^2) + eps) * weight (Zhang and Sennrich 2019).

    `weight=false` leaves out the weight, so that the norm has no parameters.
    """

    graph_safe = True
    check_with: tuple[dict[str, object], ...] = ({}, {"weight": False})

    def __init__(self, dim: int, *, eps: Positive = 1e-5, weight: bool = True) -> None:
        super().__init__(dim, eps=eps, elementwise_affine=weight)

    def forward(self, x: Tensor) -> Tensor:
        # Autocast hands over half-precision inputs, and the fused kernel wants the norm weight's dtype.
        return super().forward(x.to(self.weight.dtype) if self.elementwise_affine else x)
