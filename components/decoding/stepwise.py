"""Greedy decoding and sampling, which choose one token for each row from [rows, vocabulary] logits."""

from typing import Annotated

import torch
from torch import Tensor

from plugformer.registry.contracts.decoding import Decoding, Session
from plugformer.registry.options import Bounds, Count, Positive, Share

Probability = Annotated[float, Bounds(at_least=0, at_most=1)]


class Greedy(Decoding):
    """Greedy decoding: the most likely token at each step, argmax(logits)."""

    strategy = "greedy"

    def choose(self, logits: Tensor, session: Session) -> Tensor:
        return logits.argmax(-1)


class Sample(Decoding):
    """Temperature, top-k, top-p (nucleus) and min-p sampling.

    Draws from softmax(logits / temperature), cut to the `top_k` likeliest tokens and then to the nucleus.
    The nucleus is the smallest set of likeliest tokens whose probability reaches `top_p` (Holtzman et al. 2020).
    Last, it drops the tokens that are less than `min_p` times as likely as the likeliest (Nguyen et al. 2024).
    """

    strategy = "sample"

    def __init__(
        self, *, temperature: Positive = 1.0, top_k: Count | None = None, top_p: Share = 1.0, min_p: Probability = 0.0
    ) -> None:
        self.temperature, self.top_k, self.top_p, self.min_p = temperature, top_k, top_p, min_p

    def choose(self, logits: Tensor, session: Session) -> Tensor:
        logits = logits / self.temperature
        if self.top_k is not None and self.top_k < logits.shape[-1]:
            logits = logits.masked_fill(logits < logits.topk(self.top_k).values[:, -1:], -torch.inf)
        if self.top_p < 1:
            probabilities, tokens = logits.softmax(-1).sort(descending=True)
            beyond = probabilities.cumsum(-1) - probabilities >= self.top_p
            logits = logits.masked_fill(beyond.scatter(1, tokens, beyond), -torch.inf)
        if self.min_p:
            probabilities = logits.softmax(-1)
            logits = logits.masked_fill(probabilities < self.min_p * probabilities.amax(-1, keepdim=True), -torch.inf)
        return session.sample(logits)
