"""T5's learned relative bias."""

import math

import torch
from torch import Tensor

from plugformer.components.weights import Table, embedding_matrix, is_plain
from plugformer.registry.contracts.positional import Positional
from plugformer.registry.errors import ConfigError
from plugformer.registry.options import Count


class T5Bias(Positional):
    """T5's relative position bias: adds B[bucket(key - query), head] to the scores (Raffel et al. 2020).

    B is a learned [buckets, heads] embedding. Half of the buckets hold one distance each, and the rest widen
    logarithmically up to `max_distance`. A bidirectional stack gives half of them to each side. A causal one has
    none for later keys, so within a bidirectional run those share the bucket of distance 0.
    """

    graph_safe = True
    relative = True
    opts_in = frozenset({"bidirectional"})

    def __init__(self, heads: int, causal: bool, *, buckets: Count = 32, max_distance: Count = 128) -> None:
        super().__init__()
        self.causal = causal
        self.side = buckets if causal else buckets // 2
        self.exact = self.side // 2
        if not 0 < self.exact < max_distance:
            raise ConfigError(
                f"positional.buckets={buckets} with positional.max_distance={max_distance} leaves no room for "
                "both exact and widening buckets. Use 4 buckets or more, and a max_distance above half of them."
            )
        self.log_range = math.log(max_distance / self.exact)
        self.table = Table(buckets, heads)
        self._buckets = buckets

    def bucket(self, offset: Tensor) -> Tensor:
        distance = (-offset).clamp(min=0) if self.causal else offset.abs()
        growth = (distance.clamp(min=self.exact).float() / self.exact).log() / self.log_range
        far = (self.exact + (growth * (self.side - self.exact)).to(offset.dtype)).clamp(max=self.side - 1)
        bucket = torch.where(distance < self.exact, distance, far)
        return bucket if self.causal else bucket + (offset > 0) * self.side

    def bias(self, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return embedding_matrix(self.table, self._buckets, head.device)[self.bucket(key - query), head]

    def calls_layers(self) -> bool:
        return not is_plain(self.table)
