import torch
from torch import Tensor, nn

import plugformer


class HyperConnections(plugformer.Sublayers):
    """H' = R^T H + b f(norm(m^T H))^T, over `streams` copies H of the residual stream (Zhu et al. 2024).

    These are the static ones: m, R and b are learned for each sublayer, and start as a pre-norm block. The stack's
    first layer makes the copies, and its last sums them.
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
        layer: int,
        depth: int,
        *,
        streams: plugformer.Count = 4,
    ) -> None:
        super().__init__(dim, attention, cross_attention, feedforward, norm, dropout)
        self.streams, self.last, eye, count = streams, layer == depth - 1, torch.eye(streams), len(self.norms)
        rows = [
            torch.cat([eye[(count * layer + k) % streams][None], eye, torch.ones(1, streams)]) for k in range(count)
        ]
        self.connections = nn.ParameterList(row.flatten() for row in rows)  # as vectors, which are never decayed

    def forward(self, x: Tensor, context: plugformer.Context) -> Tensor:
        h = x[..., None].expand(*x.shape, self.streams) if x.ndim == 3 else x
        for (name, sublayer, its_context), weights in zip(self.steps(context), self.connections, strict=True):
            m, r, b = weights.view(-1, self.streams).split([1, self.streams, 1])
            out = self.dropout(sublayer(self.norms[name]((h * m).sum(-1)), its_context))
            h = (h[..., None] * r).sum(-2) + out[..., None] * b
        return h.sum(-1) if self.last else h
