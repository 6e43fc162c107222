"""A gated short convolution."""

from torch import Tensor

from plugformer.components.attention.linear_time import require_causal
from plugformer.components.sequence_ops import CausalConv
from plugformer.components.weights import Linear
from plugformer.registry.contracts.attention import Attention, Context
from plugformer.registry.options import Count


class ShortConv(Attention):
    """Gated short convolution: out(C * conv(B * v)), where B, C and v are projections of x (LFM2, 2025).

    Maps [batch, length, dim] to the same shape. The convolution is causal and depthwise, over `conv_size` tokens.
    """

    uses = frozenset()
    graph_safe = plain_attend = True
    extra_flops = 0  # its only matmuls are with its weights, which are counted anyway

    def __init__(self, dim: int, causal: bool, *, conv_size: Count = 3, bias: bool = False) -> None:
        super().__init__()
        require_causal("short_conv", causal)
        self.input_gate, self.output_gate, self.value = (Linear(dim, dim, bias) for _ in range(3))
        self.conv = CausalConv(dim, conv_size, bias)
        self.out = Linear(dim, dim, bias, role="residual")

    def forward(self, x: Tensor, context: Context) -> Tensor:
        out: Tensor = self.out(self.output_gate(x) * self.conv(self.input_gate(x) * self.value(x), context))
        return out
