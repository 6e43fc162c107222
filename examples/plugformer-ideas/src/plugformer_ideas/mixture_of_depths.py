from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import plugformer


class MixtureOfDepths(plugformer.Block):
    """x + sigmoid(r) (layer(x) - x) at the tokens that a router picks, and x at the rest (Raposo et al. 2024).

    Training picks the `share` of each row with the highest scores r, which looks ahead. A small predictor learns to
    tell those tokens one at a time, from inputs that it cannot change, and picks in its place afterwards.
    """

    looks_ahead_in_training = surrogate_gradients = True
    residual_branches = ("routed",)

    def __init__(
        self, dim: int, norm: plugformer.Factory, blocks: plugformer.Blocks, *, share: plugformer.Share = 0.125
    ) -> None:
        super().__init__()
        self.share, self.inner = share, blocks(1, share=share)
        self.norm, self.router = norm(dim), plugformer.Linear(dim, 1)
        self.hidden, self.predictor = plugformer.Linear(dim, 32, bias=True), plugformer.Linear(32, 1, bias=True)

    def forward(self, x: Tensor, context: plugformer.Context) -> Tensor:
        return context.residual("routed", x, partial(self.update, context))

    def update(self, context: plugformer.Context, x: Tensor) -> Tensor:
        normed = self.norm(x)
        scores, guesses = self.router(normed)[..., 0], self.predictor(F.silu(self.hidden(normed.detach())))[..., 0]
        real = torch.ones_like(scores, dtype=torch.bool) if context.mask is None else context.mask
        ranks = scores.masked_fill(~real, -torch.inf).argsort(dim=1, descending=True, stable=True).argsort(dim=1)
        best = ranks < self.share * real.sum(1, keepdim=True)
        errors = F.binary_cross_entropy_with_logits(guesses, best.to(guesses.dtype), reduction="none")
        context.add_row_losses((errors * real).sum(1) / real.sum(1).clamp(min=1))
        chosen = best if self.training else guesses > 0
        return scores.sigmoid()[..., None] * (context.run(self.inner, x, only=chosen) - x)
