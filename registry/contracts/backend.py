"""The backend contract: the kernel that computes attention."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from plugformer.registry.contracts.attention import Heads
from plugformer.registry.contracts.key_blocks import Chosen
from plugformer.registry.contracts.optional import claim
from plugformer.registry.contracts.score_mod import ScoreMod
from plugformer.registry.contracts.sight import Sight

Kernel = Callable[[Tensor, Tensor, Tensor], Any]
"""What `Backend.plan` returns: a function from query, key and value to the output, all [batch, heads, length, width].
With `return_lse` it gives a pair, whose second is the log-sum-exp, [batch, query heads, queries]."""


@dataclass(frozen=True)
class Request:
    """The arguments of an attention kernel, apart from the query, the key and the value."""

    sight: Sight
    """The attention mask and the bias."""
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
    """To apply to the scaled scores, in float32 or better, before the bias and the mask."""
    return_lse: bool = False
    """Whether the kernel must also return the log-sum-exp of the scores."""
    scratch: dict[str, Any] = field(default_factory=dict, compare=False)
    """A cache for work such as a block mask, shared by a pass's requests with one sight. Keep no gradient here."""
    owner: nn.Module | None = field(default=None, compare=False)
    """If there is a `score_mod`, the attention module, since the rule may read its weights or its modifiers'."""
    chosen: Chosen | None = None
    """If given, each query sees only the keys of the blocks that it has chosen."""

    @property
    def extras(self) -> list[str]:
        """Which of "score_mod", "return_lse" and "chosen" it asks for."""
        extras = []
        if self.score_mod is not None:
            extras.append("score_mod")
        if self.return_lse:
            extras.append("return_lse")
        if self.chosen is not None:
            extras.append("chosen")
        return extras

    def mask(self) -> Tensor | None:
        """The dense mask of the `sight`, narrowed to the `chosen` keys; None if all is allowed."""
        visible = self.sight.mask()
        if self.chosen is None:
            return visible
        chosen = self.chosen.mask(self.heads.query)
        return chosen if visible is None else chosen & visible

    def part(self, queries: slice, keys: slice) -> "Request":
        """The same request for one tile: a range of the queries and of the keys. The `score_mod`'s data is cut too."""
        score_mod = None if self.score_mod is None else self.score_mod.part(queries, keys)
        chosen = None if self.chosen is None else self.chosen.part(queries, keys)
        return replace(self, sight=self.sight.part(queries, keys), score_mod=score_mod, chosen=chosen, scratch={})

    @property
    def bias_parameters(self) -> list[Tensor]:
        """The parameters of the positional's bias that need a gradient."""
        if self.sight.positional is None or not self.gradients:
            return []
        return [parameter for parameter in self.sight.positional.parameters() if parameter.requires_grad]


class Backend(ABC):
    """An attention kernel, such as FlashAttention. It changes speed and memory, and never the function.

    A query that sees no key must give zeros and finite gradients. Keys and values may differ in width, and may have
    fewer heads than the queries. A backend that only delegates, as `auto` does, takes `backends`: the others, by name.
    """

    opts_in: frozenset[str] = frozenset()
    """Which of "score_mod", "return_lse", "chosen" and "bidirectional" it supports. It is sent no `Request` that needs
    another. The last is for a sight that `has_runs`, where `causal` no longer means a triangle."""
    scan_kernel = "auto"
    """The `scan` for linear recurrences, in a layer that names none itself."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.opts_in = claim(cls, "opts_in", frozenset[str]())

    def declines(self, request: Request) -> str | None:
        """The "is supported" check: why it cannot compute this request exactly, or None if it can."""
        return None

    def preference(self, request: Request) -> float:
        """Its priority under `backend=auto`, which takes the highest among the backends that do not decline.

        `reference` has 0, `flash` 10 (20.5 with its variable-length kernel), and `sparse` 5 or 20. The default is -1,
        so that installing a plugin changes no result.
        """
        return -1

    def kernel_name(self, request: Request) -> str:
        """The kernel that `plan` would use, for `describe` and `run.json`. It must read no tensor's values."""
        return type(self).__name__.lower()

    @abstractmethod
    def plan(self, request: Request) -> Kernel:
        """Prepare whatever the `Request` needs, such as a mask, and return the `Kernel`.

        This runs once per pass, and layers with equal requests share the result. With a `score_mod`, with `chosen`
        or under `torch.compile`, it runs once per call.
        """


def refusal(backend: Backend, request: Request) -> str | None:
    """Why a backend cannot serve a request: a feature that it has not opted in to, or a reason of its own."""
    for feature in [*request.extras, *(["bidirectional"] if request.sight.has_runs else [])]:
        if feature not in backend.opts_in:
            return f"it does not list {feature} in its `opts_in`. Use backend=auto."
    return backend.declines(request)
