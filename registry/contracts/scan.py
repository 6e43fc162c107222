"""The scan contract: a kernel for the linear recurrences behind Mamba-2, DeltaNet, GLA and RWKV-7."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from plugformer.registry.contracts.optional import claim

SCAN_EXTRAS = frozenset({"channel_decay", "multiple_writes", "low_rank"})


@dataclass(frozen=True)
class Recurrence:
    """The inputs of a linear recurrence, as in Mamba-2, DeltaNet, gated linear attention and RWKV-7.

    For each head and token, in this order:

        S = Diag(exp(log_decay)) S + p (r^T S)      the last term only with `low_rank`
        S = S + k u^T                               for each of the token's writes, in turn
        out = S^T q

    u is the value v, or with `beta` the delta rule's beta (v - S^T k). Consecutive heads share a query and key head. In
    what a kernel is given, padding has keys, a `log_decay` and a `low_rank` of zero, so it leaves S alone, and
    `log_decay`, `beta`, `low_rank` and `state` are float32 or better.
    """

    query: Tensor
    """[batch, key heads, length, key width]."""
    key: Tensor
    """[batch, key heads, n x length, key width]. Token t makes writes n t to n t + n - 1, and n is usually 1."""
    value: Tensor
    """[batch, heads, n x length, value width]."""
    log_decay: Tensor
    """[batch, heads, length], or [batch, heads, length, key width] for a decay of each row of S. It is at most 0, and
    minus infinity where a document starts, which empties S."""
    beta: Tensor | None
    """[batch, heads, n x length], from 0 to 2. With it, each key has a norm of at most 1."""
    state: Tensor
    """S before the first token: [batch, heads, key width, value width]."""
    low_rank: tuple[Tensor, Tensor] | None = None
    """p and r, each [batch, heads, length, key width]. They are zero where a document starts."""

    @property
    def writes(self) -> int:
        """n, the number of writes that each token makes."""
        return self.key.shape[2] // self.query.shape[2]

    @property
    def extras(self) -> list[str]:
        """Which of "channel_decay", "multiple_writes" and "low_rank" it needs."""
        extras = []
        if self.log_decay.ndim == 4:
            extras.append("channel_decay")
        if self.key.shape[2] != self.query.shape[2]:
            extras.append("multiple_writes")
        if self.low_rank is not None:
            extras.append("low_rank")
        return extras

    def tensors(self) -> dict[str, Tensor]:
        """Each tensor that it has, by name. Those of `low_rank` are "p" and "r"."""
        named = {name: getattr(self, name) for name in ("query", "key", "value", "log_decay", "beta", "state")}
        if self.low_rank is not None:
            named["p"], named["r"] = self.low_rank
        return {name: tensor for name, tensor in named.items() if tensor is not None}

    def map(self, change: Callable[[str, Tensor], Tensor]) -> "Recurrence":
        """A copy with `change(name, tensor)` in place of each of its `tensors`."""
        new = {name: change(name, tensor) for name, tensor in self.tensors().items()}
        low_rank = None if self.low_rank is None else (new["p"], new["r"])
        return Recurrence(
            new["query"], new["key"], new["value"], new["log_decay"], new.get("beta"), new["state"], low_rank
        )


class Scan(ABC):
    """A kernel that computes a `Recurrence`. Like a backend, it changes speed and memory, and never the function."""

    opts_in: frozenset[str] = frozenset()
    """Which of "channel_decay", "multiple_writes" and "low_rank" it supports, alone and together. None of its methods
    is given a `Recurrence` that needs another."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.opts_in = claim(cls, "opts_in", frozenset[str]())

    def declines(self, recurrence: Recurrence) -> str | None:
        """The "is supported" check: why it cannot compute this one, or None. It must read no tensor's values."""
        return None

    def preference(self, recurrence: Recurrence) -> float:
        """Its priority under `auto`: `recurrent` has 0, `chunked` 10 and `fla` 20. The default is -1."""
        return -1

    @abstractmethod
    def __call__(self, recurrence: Recurrence) -> tuple[Tensor, Tensor]:
        """Return the outputs, [batch, heads, length, value width], and S after the last token. Autocast is off."""


def scan_refusal(scan: Scan, recurrence: Recurrence) -> str | None:
    """Why a scan cannot serve a recurrence: a feature that it has not opted in to, or a reason of its own."""
    for feature in recurrence.extras:
        if feature not in scan.opts_in:
            return f"it does not list {feature} in its `opts_in`. Use kernel=auto or kernel=chunked."
    return scan.declines(recurrence)
