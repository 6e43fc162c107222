"""A layer without a token mixer."""

import torch
from torch import Tensor

from plugformer.registry.contracts.attention import Attention, Context


class NoAttention(Attention):
    """No token mixer, so that the layer is its feed-forward layer alone, as some are in Nemotron-H.

    It has no weights, no norm and no cache.
    """

    uses = frozenset()
    graph_safe = plain_attend = absent = True
    extra_flops = 0

    def forward(self, x: Tensor, context: Context) -> Tensor:
        return torch.zeros_like(x)
