"""Greedy decoding and sampling, which choose one token for each row from [rows, vocabulary] logits."""

import torch
from torch import Tensor

from plugformer.registry.contracts.decoding import Decoding, Session
from plugformer.registry.options import Count, Positive, Share


class Greedy(Decoding):
    """Greedy decoding: the most likely token at each step, argmax(logits)."""

    def choose(self, logits: Tensor, session: Session) -> Tensor:
        return logits.argmax(-1)


class Sample(Decoding):
    """Temperature, top-k and top-p (nucleus) sampling.

    Draws from softmax(logits / temperature), cut to the `top_k` likeliest tokens and then to the nucleus.
    The nucleus is the smallest set of likeliest tokens whose probability reaches `top_p` (Holtzman et al. 2020).
    """

    def __init__(self, *, temperature: Positive = 1.0, top_k: Count | None = None, top_p: Share = 1.0) -> None:
        self.temperature, self.top_k, self.top_p = temperature, top_k, top_p

    def choose(self, logits: Tensor, session: Session) -> Tensor:
        logits = logits / self.temperature
        if self.top_k is not None and self.top_k < logits.shape[-1]:
            logits = logits.masked_fill(logits < logits.topk(self.top_k).values[:, -1:], -torch.inf)
        if self.top_p < 1:
            probabilities, tokens = logits.softmax(-1).sort(descending=True)
            beyond = probabilities.cumsum(-1) - probabilities >= self.top_p
            logits = logits.masked_fill(beyond.scatter(1, tokens, beyond), -torch.inf)
        return session.sample(logits)
