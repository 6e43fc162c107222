"""The scan contract: a kernel for the linear recurrences behind Mamba-2, DeltaNet and gated linear attention."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Recurrence:
    """For each head and token: S = exp(log_decay) S, then S = S + k u^T, and the output is S^T q.

    u is the value, or with `beta` the delta rule's beta (v - S^T k). Consecutive heads share a query and key head.
    Padding has already been given a key and a `log_decay` of zero, so it leaves S alone. `log_decay`, `beta`
    and `state` are float32 or better.
    """

    query: Tensor
    """[batch, key heads, length, key width], as is `key`."""
    key: Tensor
    value: Tensor
    """[batch, heads, length, value width]."""
    log_decay: Tensor
    """[batch, heads, length], at most 0. It is minus infinity where a document starts, which empties S."""
    beta: Tensor | None
    """[batch, heads, length], from 0 to 2. The keys then have a length of at most 1."""
    state: Tensor
    """S before the first token: [batch, heads, key width, value width]."""


class Scan(ABC):
    """Works a `Recurrence` out. It never changes the function."""

    def declines(self, recurrence: Recurrence) -> str | None:
        """Why it cannot serve this one, or None if it can. It must not read any tensor's values."""
        return None

    def preference(self, recurrence: Recurrence) -> float:
        """`auto` takes the highest among those that accept: `recurrent` has 0, `chunked` 10 and `fla` 20."""
        return -1

    @abstractmethod
    def __call__(self, recurrence: Recurrence) -> tuple[Tensor, Tensor]:
        """The outputs, shaped like the values, and S after the last token. Autocast is off."""
