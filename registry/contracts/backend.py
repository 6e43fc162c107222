"""The backend contract: computes attention, and never changes the function or the weights."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from plugformer.registry.contracts.attention import Heads
from plugformer.registry.contracts.sight import Sight

Kernel = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Query, key and value, each [batch, heads, length, width], to [batch, query heads, queries, value width]."""


@dataclass(frozen=True)
class Request:
    """Everything about one attention except its three tensors."""

    sight: Sight
    batch: int
    heads: Heads
    scale: float
    device: torch.device
    dtype: torch.dtype
    dropout: float = 0.0
    gradients: bool = False
    """Whether a backward pass may follow."""
    weights: list[Tensor] | None = None
    """When given, each call must append its [batch, heads, queries, keys] attention weights."""

    @property
    def bias_parameters(self) -> list[Tensor]:
        """The bias's parameters that need a gradient."""
        if self.sight.positional is None or not self.gradients:
            return []
        return [parameter for parameter in self.sight.positional.parameters() if parameter.requires_grad]


class Backend(ABC):
    """A query with no visible key gives zeros and finite gradients. Key and value widths may differ."""

    def declines(self, request: Request) -> str | None:
        """Why this backend cannot serve the request exactly, or None if it can."""
        return None

    def preference(self, request: Request) -> float:
        """`auto` takes the highest among those that accept: `reference` has 0, `flash` 10, `sparse` 5 or 20."""
        return -1

    def kernel_name(self, request: Request) -> str:
        """What `plan` would use, for `describe` and the record of a run. It must not read any tensor's values."""
        return type(self).__name__.lower()

    @abstractmethod
    def plan(self, request: Request) -> Kernel:
        """Prepare once per pass; the layers that ask alike share the result."""
