"""The pattern contract: the shape of the attention mask, such as a sliding window."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from plugformer.registry.contracts.optional import claim


@dataclass(frozen=True)
class Reach:
    """A bound on a pattern's sliding window, from which the cache's size and the sparse tiles follow.

    It promises that the query and the key of an allowed pair are at most `distance` apart, and a multiple of `stride`
    apart, unless one of them is among the first `leading` tokens or is marked in `global_mask`.
    """

    distance: int
    stride: int = 1
    leading: int = 0


class Pattern(ABC):
    """Which keys a query may attend to, like FlexAttention's `mask_mod`. It must not change once it is made.

    The framework adds causality, padding and the isolation of documents. A causal stack cuts a symmetric pattern to
    its earlier keys, and refuses one that singles out later keys, as a lookahead does. For a prefix LM, pass
    `bidirectional` to the model. The pattern then applies within each run too.

    ```python
    class Neighbours(plugformer.Pattern):
        fills_reach = True

        def allows(self, query, key):
            return (query - key).abs() <= 3

        def reach(self):
            return plugformer.Reach(distance=3)
    ```
    """

    unrestricted = False
    """True if `allows` is always true, which lets backends leave the mask out."""
    fills_reach = False
    """True for a plain sliding window, whose `allows` is exactly `abs(query - key) <= reach().distance`. FlashAttention
    computes that with no mask. A subclass that defines a method must say so again."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.fills_reach = claim(cls, "fills_reach", False)

    @abstractmethod
    def allows(self, query: Tensor, key: Tensor) -> Tensor:
        """Whether each query may see each key, pointwise over integer tensors that broadcast.

        Each number counts the real tokens before that token in its document. This is traced into GPU kernels, so use
        only tensor operations.
        """

    def reach(self) -> Reach | None:
        """A `Reach` that bounds `allows`, or None for no bound.

        With one, the KV cache becomes a ring buffer, and `backend=sparse` finds its tiles without trying them all.
        """
        return None

    def allows_marked(self, query: Tensor, key: Tensor, query_marked: Tensor, key_marked: Tensor) -> Tensor:
        """Override this to read the caller's `global_mask`. It replaces `allows` in passes that have one."""
        return self.allows(query, key)

    @property
    def reads_marks(self) -> bool:
        return type(self).allows_marked is not Pattern.allows_marked
