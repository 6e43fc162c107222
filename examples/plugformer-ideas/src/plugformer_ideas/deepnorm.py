from functools import partial

from torch import Tensor, nn

import plugformer


class DeepNorm(plugformer.Sublayers):
    """norm(alpha x + f(x)), with the MLP's, value and output weights starting beta times as large (Wang et al. 2022).

    With n sublayers in the stack, alpha = n^(1/4) and beta = (4 n)^(-1/4). Those are the paper's values for every
    stack but an encoder-decoder's encoder, which here takes those of an encoder alone.
    """

    graph_safe = True
    final_norm = False

    def __init__(
        self,
        dim: int,
        attention: plugformer.Attention,
        cross_attention: plugformer.Attention | None,
        feedforward: plugformer.FeedForward,
        norm: plugformer.Factory,
        dropout: float,
        depth: int,
    ) -> None:
        super().__init__(dim, attention, cross_attention, feedforward, norm, dropout)
        sublayers = len(self.norms) * depth
        self.alpha = sublayers**0.25
        for name, module in self.named_modules():
            scaled = name.startswith("feedforward") or name.endswith(("value", "out"))
            if scaled and isinstance(module, plugformer.Linear | plugformer.GroupedLinear):
                module.init_gain = (4 * sublayers) ** -0.25

    def residual_branch(self, name: str, sublayer: nn.Module, context: plugformer.Context, x: Tensor) -> Tensor:
        return self.dropout(sublayer(x, context)) / self.alpha

    def forward(self, x: Tensor, context: plugformer.Context) -> Tensor:
        for name, *step in self.steps(context):
            x = self.norms[name](self.alpha * context.residual(name, x, partial(self.residual_branch, name, *step)))
        return x
