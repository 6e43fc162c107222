from typing import Any

import torch
from torch import Tensor

import plugformer


class MultiToken(plugformer.LanguageHead):
    """Also trains on the token after next, through one more block and the same output layer (DeepSeek-V3, 2024).

    That block reads W [norm(h_t), norm(embed(token_t+1))]. It runs in training alone, and its loss counts `weight`
    times.
    """

    graph_safe = True

    def __init__(
        self,
        dim: int,
        vocab_size: int,
        embedding: plugformer.Embedding,
        norm: plugformer.Factory,
        activation: plugformer.Factory,
        gated: bool,
        causal: bool,
        blocks: plugformer.Blocks,
        *,
        weight: plugformer.Positive = 0.3,
        **options: Any,
    ) -> None:
        if not causal:
            raise plugformer.ConfigError("head=multi_token predicts later tokens, so it needs a causal model.")
        super().__init__(dim, vocab_size, embedding, norm, activation, gated, **options)
        self.hidden_norm, self.token_norm, self.join = norm(dim), norm(dim), plugformer.Linear(2 * dim, dim)
        self.block, self.weight = blocks(1), weight
        self.extra_flops += 2 * dim * vocab_size  # the output layer runs twice

    def loss_for_targets(self, hidden: Tensor, targets: Tensor, context: plugformer.LossContext) -> Tensor:
        following = context.embed(context.ahead(context.tokens, fill=0))
        x = self.join(torch.cat([self.hidden_norm(hidden), self.token_norm(following)], -1))
        further = self.logit_loss(context.run(self.block, x), context.ahead(targets), context)
        context.add_loss(self.weight * further / (targets != plugformer.IGNORED).sum().clamp(min=1))
        return self.logit_loss(hidden, targets, context)
