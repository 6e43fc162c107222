"""The scan contract: a kernel for the linear recurrences behind Mamba-2, DeltaNet and gated linear attention."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Recurrence:
    """The inputs of a linear recurrence, as in Mamba-2, DeltaNet and gated linear attention.

    For each head and token, S = exp(log_decay) S + k u^T, and the output is S^T q. u is the value v, or with `beta` the
    delta rule's beta (v - S^T k), taken after the decay. Consecutive heads share a query and key head. In what a kernel
    is given, padding has a key and a `log_decay` of zero, so it leaves S alone, and `log_decay`, `beta` and `state` are
    float32 or better.
    """

    query: Tensor
    """[batch, key heads, length, key width]."""
    key: Tensor
    """The same shape as `query`."""
    value: Tensor
    """[batch, heads, length, value width]."""
    log_decay: Tensor
    """[batch, heads, length], at most 0. It is minus infinity where a document starts, which empties S."""
    beta: Tensor | None
    """[batch, heads, length], from 0 to 2. With it, each key has a norm of at most 1."""
    state: Tensor
    """S before the first token: [batch, heads, key width, value width]."""


class Scan(ABC):
    """A kernel that computes a `Recurrence`. Like a backend, it changes speed and memory, and never the function."""

    def declines(self, recurrence: Recurrence) -> str | None:
        """The "is supported" check: why it cannot compute this one, or None. It must read no tensor's values."""
        return None

    def preference(self, recurrence: Recurrence) -> float:
        """Its priority under `auto`: `recurrent` has 0, `chunked` 10 and `fla` 20. The default is -1."""
        return -1

    @abstractmethod
    def __call__(self, recurrence: Recurrence) -> tuple[Tensor, Tensor]:
        """Return the outputs, shaped like the values, and S after the last token. Autocast is off."""
