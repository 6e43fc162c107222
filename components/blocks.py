"""Blocks: where a layer's norms and residual connections go. Each maps [batch, length, dim] to the same shape."""

from functools import partial

from torch import Tensor, nn

from plugformer.components.sequence_ops import CausalConv
from plugformer.registry.contracts.attention import Attention, Context
from plugformer.registry.contracts.parts import Block, Factory, FeedForward
from plugformer.registry.options import Count


class Sublayers(Block):
    """Holds attention, cross-attention if there is any, and the feed-forward layer, each with a norm.

    It runs them in turn, as x + `residual_branch`(x), which is pre-norm unless you override that method. A sublayer
    that is `absent` gets no norm and no step.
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
        given = {"attention": attention, "cross_attention": cross_attention, "feedforward": feedforward}
        self.norms = nn.ModuleDict({name: norm(dim) for name, sublayer in given.items() if _present(sublayer)})
        self.dropout = nn.Dropout(dropout)

    def steps(self, context: Context) -> list[tuple[str, nn.Module, Context]]:
        """Each sublayer in order, with the name of its norm and its context."""
        steps: list[tuple[str, nn.Module, Context]] = [("attention", self.attention, context)]
        if self.cross_attention is not None and context.cross is not None:
            steps.append(("cross_attention", self.cross_attention, context.cross))
        steps.append(("feedforward", self.feedforward, context))
        return [step for step in steps if _present(step[1])]

    def residual_branch(self, name: str, sublayer: nn.Module, context: Context, x: Tensor) -> Tensor:
        """What one of the `steps` adds to the stream."""
        out: Tensor = self.dropout(sublayer(self.norms[name](x), context))
        return out

    def forward(self, x: Tensor, context: Context) -> Tensor:
        for step in self.steps(context):
            x = context.residual(step[0], x, partial(self.residual_branch, *step))
        return x


def _present(sublayer: nn.Module | None) -> bool:
    return sublayer is not None and not (isinstance(sublayer, Attention | FeedForward) and sublayer.absent)


class PreNorm(Sublayers):
    """Pre-norm (Pre-LN): x + f(norm(x)) for each sublayer f, and a final norm on the stack (Xiong et al. 2020)."""

    graph_safe = True


class PostNorm(Sublayers):
    """Post-norm (Post-LN): norm(x + f(x)) for each sublayer f (Vaswani et al. 2017)."""

    graph_safe = True
    final_norm = False

    def residual_branch(self, name: str, sublayer: nn.Module, context: Context, x: Tensor) -> Tensor:
        out: Tensor = self.dropout(sublayer(x, context))
        return out

    def forward(self, x: Tensor, context: Context) -> Tensor:
        for step in self.steps(context):
            x = self.norms[step[0]](context.residual(step[0], x, partial(self.residual_branch, *step)))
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

    def residual_branch(self, name: str, sublayer: nn.Module, context: Context, x: Tensor) -> Tensor:
        out: Tensor = self.dropout(self.output_norms[name](sublayer(x, context)))
        return out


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

    def residual_branch(self, name: str, sublayer: nn.Module, context: Context, x: Tensor) -> Tensor:
        out: Tensor = self.dropout(self.output_norms[name](sublayer(self.norms[name](x), context)))
        return out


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
        if layer == 0 and "attention" in self.norms:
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

    def residual_branch(self, name: str, sublayer: nn.Module, context: Context, x: Tensor) -> Tensor:
        normed = self.norms[name](x)
        out: Tensor = self.dropout(sublayer(normed + self.convs[name](normed, context), context))
        return out


class Parallel(Sublayers):
    """Parallel attention and MLP: x + attention(norm(x)) + mlp(norm(x)).

    Each sublayer has its own norm (GPT-NeoX, Black et al. 2022), unless `shared_norm` is set (GPT-J, PaLM).
    """

    graph_safe = True
    residual_branches = ("parallel",)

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
            self.norms = nn.ModuleDict({"attention": next(iter(self.norms.values()))})

    def forward(self, x: Tensor, context: Context) -> Tensor:
        return context.residual("parallel", x, partial(self._side_by_side, context))

    def _side_by_side(self, context: Context, x: Tensor) -> Tensor:
        normed = {name: norm(x) for name, norm in self.norms.items()}
        first, *others = [
            self.dropout(sublayer(normed[name if name in normed else "attention"], sublayer_context))
            for name, sublayer, sublayer_context in self.steps(context)
        ]
        out: Tensor = sum(others, first.to(x.dtype))
        return out
