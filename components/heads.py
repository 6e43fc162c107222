"""From vectors to outputs."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from plugformer.components.weights import Linear
from plugformer.registry.contracts.parts import Embedding, Factory, Head
from plugformer.registry.errors import ConfigError


class Transform(nn.Module):
    """norm(f(dense(x))), which BERT puts before its vocabulary projection."""

    def __init__(self, dim: int, norm: Factory, activation: Factory, gated: bool) -> None:
        super().__init__()
        self.gate = Linear(dim, dim, bias=True) if gated else None
        self.dense = Linear(dim, dim, bias=True)
        self.activation = activation(dim)
        self.norm = norm(dim)

    def forward(self, x: Tensor) -> Tensor:
        inputs = (self.dense(x),) if self.gate is None else (self.gate(x), self.dense(x))
        out: Tensor = self.norm(self.activation(*inputs))
        return out


class LanguageHead(Head):
    """Logits over the vocabulary, from the embedding table (`tied`) or from a matrix of its own.

    `scale` first multiplies by dim^-0.5, as T5 and PaLM do, and `transform` adds BERT's dense layer and norm.
    """

    predicts_tokens = True

    def __init__(
        self,
        dim: int,
        vocab_size: int,
        embedding: Embedding,
        norm: Factory,
        activation: Factory,
        gated: bool,
        *,
        tied: bool = False,
        bias: bool = False,
        scale: bool = False,
        transform: bool = False,
    ) -> None:
        super().__init__()
        if tied and embedding.table() is None:
            raise ConfigError("head.tied=true needs an embedding with a token table. Set head.tied=false.")
        # A tied head borrows the table at each call. With no second reference to it, no copy, move or load can
        # untie the two.
        self.table = embedding.table
        self.transform = Transform(dim, norm, activation, gated) if transform else nn.Identity()
        self.output = None if tied else Linear(dim, vocab_size, role="head")
        self.bias = nn.Parameter(torch.zeros(vocab_size)) if bias else None
        self.scale = dim**-0.5 if scale else None
        self.extra_flops = 2 * dim * vocab_size if tied else 0

    def forward(self, hidden: Tensor, mask: Tensor | None = None) -> Tensor:
        hidden = self.transform(hidden)
        if self.scale is not None:
            hidden = hidden * self.scale
        weight = self.table() if self.output is None else self.output.weight
        assert weight is not None
        return F.linear(hidden, weight, self.bias)
