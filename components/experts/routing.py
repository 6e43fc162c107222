"""Which experts each token goes to, with what weights, and how evenly."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from plugformer.registry.errors import ConfigError


@dataclass(frozen=True)
class Routing:
    experts: int
    active: int
    routing: Literal["softmax", "sigmoid"]
    renormalize: bool
    scale: float
    groups: int
    active_groups: int

    def __post_init__(self) -> None:
        if self.experts % self.groups:
            raise ConfigError(f"feedforward.groups={self.groups} does not divide feedforward.experts={self.experts}.")
        if self.active_groups > self.groups:
            raise ConfigError(
                f"feedforward.active_groups={self.active_groups} is above feedforward.groups={self.groups}."
            )
        if self.active > self.experts:
            raise ConfigError(f"feedforward.active={self.active} is above feedforward.experts={self.experts}.")
        if self.active > (within := self.experts // self.groups * self.active_groups):
            raise ConfigError(
                f"feedforward.active={self.active} is above the {within} experts that "
                f"feedforward.active_groups={self.active_groups} leaves to choose from."
            )

    def scores(self, logits: Tensor) -> Tensor:
        return logits.softmax(-1) if self.routing == "softmax" else logits.sigmoid()

    def choose(self, scores: Tensor) -> Tensor:
        """[..., experts] to the `active` best, within the groups whose two best scores have the largest sums."""
        if self.active_groups < self.groups:
            grouped = scores.unflatten(-1, (self.groups, -1))
            merit = grouped.topk(min(2, grouped.shape[-1])).values.sum(-1)
            closed = torch.ones_like(merit, dtype=torch.bool).scatter(-1, merit.topk(self.active_groups).indices, False)
            scores = grouped.masked_fill(closed[..., None], -torch.inf).flatten(-2)
        return scores.topk(self.active).indices

    def weights(self, scores: Tensor, chosen: Tensor) -> Tensor:
        weights = scores.gather(-1, chosen)
        return self.scale * (_shares(weights) if self.renormalize else weights)


def imbalance(scores: Tensor, load: Tensor, real: Tensor) -> Tensor:
    """experts x the sum of each one's share of the load times its mean share of the scores. An even load gives 1.

    One for each row, from `scores` [rows, length, experts], `load` [rows, experts] and `real` [rows, length, 1].
    """
    mean = (_shares(scores) * real).sum(1) / real.sum(1).clamp(min=1)
    return scores.shape[-1] * (_shares(load) * mean).sum(-1)


def _shares(x: Tensor) -> Tensor:
    return x / (x.sum(-1, keepdim=True) + 1e-20)
