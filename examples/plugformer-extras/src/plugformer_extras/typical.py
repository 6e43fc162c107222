import torch
from torch import Tensor

import plugformer


class Typical(plugformer.Decoding):
    """Samples among the tokens whose surprise is nearest to the entropy, up to a total `mass` (Meister et al. 2023)."""

    def __init__(self, *, mass: plugformer.Share = 0.9) -> None:
        self.mass = mass

    def choose(self, logits: Tensor, session: plugformer.Session) -> Tensor:
        probabilities = logits.softmax(-1)
        entropy = torch.special.entr(probabilities).sum(-1, keepdim=True)
        order = (logits.log_softmax(-1) + entropy).abs().argsort(-1)
        ranked = probabilities.gather(1, order)
        beyond = ranked.cumsum(-1) - ranked >= self.mass
        return session.sample(logits.masked_fill(beyond.scatter(1, order, beyond), -torch.inf))
