"""The pattern contract: which keys a query may see."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Reach:
    """A promise about a pattern, from which the cache's size and the sparse tiles follow.

    Unless the query or the key is marked or among the first `leading` tokens, an allowed pair is at most
    `distance` apart, and that distance is a multiple of `stride`.
    """

    distance: int
    stride: int = 1
    leading: int = 0


class Pattern(ABC):
    """A frozen value. The framework adds causality, padding and document isolation to whatever it allows."""

    unrestricted = False
    """True if `allows` is always true, which lets backends leave the mask out."""

    @abstractmethod
    def allows(self, query: Tensor, key: Tensor) -> Tensor:
        """Pointwise over integer tensors that broadcast. Each counts the real tokens before it in its document."""

    def reach(self) -> Reach | None:
        """A conservative bound on `allows`, or None for no bound."""
        return None

    def allows_marked(self, query: Tensor, key: Tensor, query_marked: Tensor, key_marked: Tensor) -> Tensor:
        """Override this to read the caller's `global_mask`. It replaces `allows` in passes that have one."""
        return self.allows(query, key)

    @property
    def reads_marks(self) -> bool:
        return type(self).allows_marked is not Pattern.allows_marked
