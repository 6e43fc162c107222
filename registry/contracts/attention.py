"""The attention contract: a layer that mixes tokens, and the context through which it sees the pass."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor, nn

Shapes = dict[str, tuple[int, ...]]
Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class Heads:
    """The shape of what an attention hands to `Context.attend`."""

    query: int
    key_value: int
    key_width: int
    value_width: int
    rotary_width: int


class Context(ABC):
    """One layer's view of one forward pass. It hides the cache, the pattern, the positional and the backend."""

    mask: Tensor | None
    """[batch, length], true at real tokens; None when there is no padding."""
    starts: Tensor | None
    """[batch, length], true at the first real token of each document; None when rows are not packed."""
    cross: "Context | None" = None
    """What a block passes to its cross-attention."""

    @abstractmethod
    def rotate(self, x: Tensor) -> Tensor:
        """Apply the positional's rotation, if any, to this pass's [batch, heads, length, rotary_width]."""

    @abstractmethod
    def recall(self, x: Tensor, project: Callable[[Tensor], Tensors]) -> Tensors:
        """The tensors named in `Attention.history` for every token that may be attended to.

        `project` maps [batch, length, dim] to [batch, heads, length, width] tensors. In self-attention it is
        applied to `x` and joined to the cached past; in cross-attention, once, to the source.
        """

    @abstractmethod
    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, *, scale: float | None = None, dropout: float = 0.0
    ) -> Tensor:
        """softmax(scale * query key^T + bias) value over the visible keys, all [batch, heads, length, width]."""

    @abstractmethod
    def load(self) -> Tensors:
        """The tensors named in `Attention.state`, as the previous chunk left them; zeros at the start."""

    @abstractmethod
    def store(self, **state: Tensor) -> None:
        """Keep state for the next chunk. Without a cache this does nothing."""

    @abstractmethod
    def add_loss(self, loss: Tensor) -> None:
        """Add a scalar to the output's `aux_loss`, which training adds to the task's loss."""


class Attention(nn.Module, ABC):
    """Mixes tokens and owns the weights that do so."""

    uses = frozenset({"pattern", "bias", "rotation", "source"})
    """What it honours. `attend` brings the pattern and the bias, `rotate` the rotation, and `recall` the source
    that cross-attention needs. An override that depends on anything else is refused."""
    heads: Heads | None = None
    """None for a mixer that never calls `attend`."""

    @abstractmethod
    def forward(self, x: Tensor, context: Context) -> Tensor:
        """[batch, length, dim] to the same shape."""

    def history(self) -> Shapes:
        """The (heads, width) of each tensor that is cached per token."""
        if (heads := self.heads) is None:
            return {}
        return {"key": (heads.key_value, heads.key_width), "value": (heads.key_value, heads.value_width)}

    def state(self) -> Shapes:
        """The shape of each tensor that is cached per row, whatever the length."""
        return {}
