from torch import Tensor, nn

import plugformer


class Canon(plugformer.Sublayers):
    """x + f(h + conv(h)) with h = norm(x), for each sublayer f: Canon layers A and C (Allen-Zhu 2025).

    conv is a causal depthwise convolution over `size` tokens.
    """

    graph_safe = True

    def __init__(
        self,
        dim: int,
        attention: plugformer.Attention,
        cross_attention: plugformer.Attention | None,
        feedforward: plugformer.FeedForward,
        norm: plugformer.Factory,
        dropout: float,
        *,
        size: plugformer.Count = 4,
    ) -> None:
        super().__init__(dim, attention, cross_attention, feedforward, norm, dropout)
        self.convs = nn.ModuleDict({name: plugformer.CausalConv(dim, size) for name in self.norms})

    def residual_branch(self, name: str, sublayer: nn.Module, context: plugformer.Context, x: Tensor) -> Tensor:
        h = self.norms[name](x)
        return self.dropout(sublayer(h + self.convs[name](h, context), context))
