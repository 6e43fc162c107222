"""Blocks: where a layer's norms and residual connections go. Each maps [batch, length, dim] to the same shape."""

from torch import Tensor, nn

from plugformer.components.sequence_ops import CausalConv
from plugformer.registry.contracts.attention import Attention, Context
from plugformer.registry.contracts.parts import Block, Factory, FeedForward
from plugformer.registry.options import Count


class Sublayers(Block):
    """Holds attention, cross-attention if there is any, and the feed-forward layer, each with a norm.

    A feed-forward layer that is `absent` gets no norm and no step.
    """

    def __init__(
        self,
        dim: int,
        attention: Attention,
        cross_attention: Attention | None,
        feedforward: FeedForward,
        norm: Factory,
        dropout: float,
    ) -> None:
        super().__init__()
        self.attention, self.cross_attention, self.feedforward = attention, cross_attention, feedforward
        present: dict[str, nn.Module | None] = {"attention": attention, "cross_attention": cross_attention}
        present["feedforward"] = None if _absent(feedforward) else feedforward
        self.norms = nn.ModuleDict({name: norm(dim) for name, sublayer in present.items() if sublayer is not None})
        self.dropout = nn.Dropout(dropout)

    def steps(self, context: Context) -> list[tuple[str, nn.Module, Context]]:
        """Each sublayer in order, with the name of its norm and its context."""
        steps: list[tuple[str, nn.Module, Context]] = [("attention", self.attention, context)]
        if self.cross_attention is not None and context.cross is not None:
            steps.append(("cross_attention", self.cross_attention, context.cross))
        return steps if _absent(self.feedforward) else [*steps, ("feedforward", self.feedforward, context)]


def _absent(feedforward: nn.Module) -> bool:
    return isinstance(feedforward, FeedForward) and feedforward.absent


class PreNorm(Sublayers):
    """Pre-norm (Pre-LN): x + f(norm(x)) for each sublayer f, and a final norm on the stack (Xiong et al. 2020)."""

    graph_safe = True

    def forward(self, x: Tensor, context: Context) -> Tensor:
        for name, sublayer, sublayer_context in self.steps(context):
            x = x + self.dropout(sublayer(self.norms[name](x), sublayer_context))
        return x


class PostNorm(Sublayers):
    """Post-norm (Post-LN): norm(x + f(x)) for each sublayer f (Vaswani et al. 2017)."""

    graph_safe = True
    final_norm = False

    def forward(self, x: Tensor, context: Context) -> Tensor:
        for name, sublayer, sublayer_context in self.steps(context):
            x = self.norms[name](x + self.dropout(sublayer(x, sublayer_context)))
        return x


class OutputNorm(Sublayers):
    """Reordered norm: x + norm(f(x)) for each sublayer f, and a final norm on the stack (OLMo 2, 2025)."""

    graph_safe = True

    def __init__(
        self,
        dim: int,
        attention: Attention,
        cross_attention: Attention | None,
        feedforward: FeedForward,
        norm: Factory,
        dropout: float,
    ) -> None:
        super().__init__(dim, attention, cross_attention, feedforward, norm, dropout)
        # Named as in `sandwich`, so that a checkpoint's output norms load here and its input norms do not.
        self.output_norms = self.norms
        del self.norms

    def branch_ends(self) -> list[nn.Module]:
        return list(self.output_norms.values())

    def forward(self, x: Tensor, context: Context) -> Tensor:
        for name, sublayer, sublayer_context in self.steps(context):
            x = x + self.dropout(self.output_norms[name](sublayer(x, sublayer_context)))
        return x


class Sandwich(Sublayers):
    """Sandwich norm: x + norm(f(norm(x))) for each sublayer f, and a final norm (Ding et al. 2021; Gemma 2)."""

    graph_safe = True

    def __init__(
        self,
        dim: int,
        attention: Attention,
        cross_attention: Attention | None,
        feedforward: FeedForward,
        norm: Factory,
        dropout: float,
    ) -> None:
        super().__init__(dim, attention, cross_attention, feedforward, norm, dropout)
        self.output_norms = nn.ModuleDict({name: norm(dim) for name in self.norms})

    def branch_ends(self) -> list[nn.Module]:
        return list(self.output_norms.values())

    def forward(self, x: Tensor, context: Context) -> Tensor:
        for name, sublayer, sublayer_context in self.steps(context):
            x = x + self.dropout(self.output_norms[name](sublayer(self.norms[name](x), sublayer_context)))
        return x


class SkipFirstNorm(PreNorm):
    """Pre-norm without the norm before the first layer's attention, for a stack with `input_norm` (ModernBERT)."""

    def __init__(
        self,
        dim: int,
        attention: Attention,
        cross_attention: Attention | None,
        feedforward: FeedForward,
        norm: Factory,
        dropout: float,
        layer: int,
    ) -> None:
        super().__init__(dim, attention, cross_attention, feedforward, norm, dropout)
        if layer == 0:
            self.norms["attention"] = nn.Identity()


class ConvPreNorm(Sublayers):
    """Pre-norm with Canon layers A and C: x + f(h + conv(h)), where h = norm(x) (Allen-Zhu 2025).

    The convolution is causal and depthwise, over `size` tokens.
    """

    graph_safe = True

    def __init__(
        self,
        dim: int,
        attention: Attention,
        cross_attention: Attention | None,
        feedforward: FeedForward,
        norm: Factory,
        dropout: float,
        *,
        size: Count = 4,
    ) -> None:
        super().__init__(dim, attention, cross_attention, feedforward, norm, dropout)
        self.convs = nn.ModuleDict({name: CausalConv(dim, size) for name in self.norms})

    def forward(self, x: Tensor, context: Context) -> Tensor:
        for name, sublayer, sublayer_context in self.steps(context):
            normed = self.norms[name](x)
            x = x + self.dropout(sublayer(normed + self.convs[name](normed, context), sublayer_context))
        return x


class Parallel(Sublayers):
    """Parallel attention and MLP: x + attention(norm(x)) + mlp(norm(x)).

    Each sublayer has its own norm (GPT-NeoX, Black et al. 2022), unless `shared_norm` is set (GPT-J, PaLM).
    """

    graph_safe = True

    def __init__(
        self,
        dim: int,
        attention: Attention,
        cross_attention: Attention | None,
        feedforward: FeedForward,
        norm: Factory,
        dropout: float,
        *,
        shared_norm: bool = False,
    ) -> None:
        super().__init__(dim, attention, cross_attention, feedforward, norm, dropout)
        if shared_norm:
            self.norms = nn.ModuleDict({"attention": self.norms["attention"]})

    def forward(self, x: Tensor, context: Context) -> Tensor:
        normed = {name: norm(x) for name, norm in self.norms.items()}
        for name, sublayer, sublayer_context in self.steps(context):
            x = x + self.dropout(sublayer(normed.get(name, normed["attention"]), sublayer_context))
        return x
