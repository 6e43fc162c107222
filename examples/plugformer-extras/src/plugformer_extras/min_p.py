import math

from torch import Tensor

import plugformer


class MinP(plugformer.Decoding):
    """Samples among the tokens that are at least `p` times as likely as the likeliest (Nguyen et al. 2024)."""

    def __init__(self, *, p: plugformer.Share = 0.1, temperature: plugformer.Positive = 1.0) -> None:
        self.p, self.temperature = p, temperature

    def choose(self, logits: Tensor, session: plugformer.Session) -> Tensor:
        logits = logits / self.temperature
        return session.sample(logits.masked_fill(logits < logits.amax(-1, keepdim=True) + math.log(self.p), -math.inf))
