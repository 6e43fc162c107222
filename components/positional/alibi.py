"""Attention with linear biases (ALiBi)."""

import torch
from torch import Tensor

from plugformer.registry.contracts.positional import Positional


class ALiBi(Positional):
    """ALiBi: adds -slope x |query - key| to the scores, with a fixed slope for each head (Press et al. 2021).

    The bias is [heads, queries, keys]. With n the largest power of two up to `heads`, the first n slopes are
    2^(-8/n), 2^(-16/n), ... The other heads take every second slope of the sequence for 2n.
    """

    graph_safe = True
    relative = True

    def __init__(self, heads: int) -> None:
        super().__init__()
        self.whole = 1 << (heads.bit_length() - 1)  # n, the largest power of two up to `heads`

    def slope(self, head: Tensor) -> Tensor:
        rank = torch.where(head < self.whole, head + 1.0, head - self.whole + 0.5)
        return torch.exp2(-8.0 / self.whole * rank)

    def bias(self, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return -self.slope(head) * (query - key).abs().float()
