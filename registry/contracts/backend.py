"""The backend contract: computes attention, and never changes the function or the weights."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from plugformer.registry.contracts.attention import Heads
from plugformer.registry.contracts.optional import claim
from plugformer.registry.contracts.score_mod import ScoreMod
from plugformer.registry.contracts.sight import Sight

Kernel = Callable[[Tensor, Tensor, Tensor], Any]
"""Query, key and value, each [batch, heads, length, width], to [batch, query heads, queries, value width].
With `return_lse`, to that and [batch, query heads, queries]."""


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
    score_mod: ScoreMod | None = None
    """Applies to the scaled product, in float32 or better, before the bias and the mask."""
    return_lse: bool = False
    scratch: dict[str, Any] = field(default_factory=dict, compare=False)
    """Shared by one pass's requests that have the same sight, for work such as a block mask. Keep no gradient here."""
    owner: nn.Module | None = field(default=None, compare=False)
    """The attention, if there is a `score_mod`, which may read its weights or its modifiers'."""

    @property
    def extras(self) -> list[str]:
        """What it asks for that a backend must opt in to."""
        return ["score_mod"] * (self.score_mod is not None) + ["return_lse"] * self.return_lse

    def part(self, queries: slice, keys: slice) -> "Request":
        """The same request over a range of the queries and a range of the keys."""
        score_mod = None if self.score_mod is None else self.score_mod.part(queries, keys)
        return replace(self, sight=self.sight.part(queries, keys), score_mod=score_mod, scratch={})

    @property
    def bias_parameters(self) -> list[Tensor]:
        """The bias's parameters that need a gradient."""
        if self.sight.positional is None or not self.gradients:
            return []
        return [parameter for parameter in self.sight.positional.parameters() if parameter.requires_grad]


class Backend(ABC):
    """A query with no visible key gives zeros and finite gradients. Key and value widths may differ."""

    opts_in: frozenset[str] = frozenset()
    """Which of "score_mod" and "return_lse" it serves. A subclass with methods of its own must list them again."""
    scan_kernel = "auto"
    """The kernel for linear recurrences, in a layer that names none itself."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.opts_in = claim(cls, "opts_in", frozenset[str]())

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
        """Prepare once per pass; the layers that ask alike share the result. A `score_mod` is planned alone."""


def refusal(backend: Backend, request: Request) -> str | None:
    """Why a backend cannot serve a request: a feature that it has not opted in to, or a reason of its own."""
    for feature in request.extras:
        if feature not in backend.opts_in:
            return f"it does not list {feature} in its `opts_in`. Use backend=auto."
    return backend.declines(request)
