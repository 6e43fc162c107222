"""Contracts for the parts around attention."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

from torch import Tensor, nn

from plugformer.registry.contracts.attention import Context
from plugformer.registry.contracts.tokenizer import Tokenizer

Factory = Callable[[int], nn.Module]
"""Makes the chosen norm or activation for a width."""
Role = Literal["embedding", "hidden", "residual", "head"]
"""What a weight does: looked up, inside a sublayer, writing to the residual stream, or giving outputs."""


class FeedForward(nn.Module, ABC):
    """Transforms each token alone. An activation whose class sets `gated = True` is called as f(gate, value)."""

    @abstractmethod
    def forward(self, x: Tensor, context: Context) -> Tensor:
        """[batch, length, dim] to the same shape. The context has the padding mask and takes auxiliary losses."""


class Block(nn.Module, ABC):
    """Joins a layer's sublayers, norms and residual connections."""

    final_norm = True
    """Whether a stack that ends with this block needs a norm after it."""

    @abstractmethod
    def forward(self, x: Tensor, context: Context) -> Tensor:
        """Pass `context` to the attention and the feed-forward layer, and `context.cross` to cross-attention."""


@dataclass(frozen=True)
class ImageFormat:
    """How a picture becomes a model's input: resized, scaled to [0, 1], then (x - mean) / std for each channel."""

    height: int
    width: int
    channels: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    resample: str


class Embedding(nn.Module, ABC):
    segment_count = 0
    """How many segment ids it tells apart."""
    image_format: ImageFormat | None = None
    """Set by an embedding whose inputs are [batch, channels, height, width] pixels."""
    notes: Sequence[str] = ()
    """What `prime` reported. The framework sets this."""

    @abstractmethod
    def forward(self, inputs: Tensor) -> Tensor:
        """Inputs to [batch, length, dim]. It may also take `segments`, which is passed when the caller gives it."""

    def table(self) -> Tensor | None:
        """[vocab_size, dim], for a tied head; None if there is no such table."""
        return None

    def prime(self, tokenizer: Tokenizer | None) -> list[str]:
        """Replace newly drawn weights, such as from a file. Not called for stored ones. Returns lines for the log."""
        return []


class Head(nn.Module, ABC):
    predicts_tokens = False
    """Whether it gives each position logits over the vocabulary, as generation needs."""
    pools = False
    """Whether it gives one output for each row, and not one for each position."""
    labels: tuple[str, ...] = ()
    """The name of each logit, if they stand for classes."""

    @abstractmethod
    def forward(self, hidden: Tensor, mask: Tensor | None) -> Tensor:
        """[batch, length, dim] and the padding mask to the model's `logits`."""

    def scores(self, logits: Tensor) -> Tensor:
        """What `predict` reports for its logits."""
        return logits.softmax(-1)


class Init(ABC):
    """Draws the first weights of every `plugformer.Linear` and `plugformer.Table`."""

    @abstractmethod
    def fill(self, weight: Tensor, role: Role) -> None:
        """Fill [outputs, inputs] or [rows, dim] in place from PyTorch's generator, which is already seeded."""


@dataclass(frozen=True)
class StackRole:
    name: Literal["encoder", "decoder"]
    causal: bool
    cross: bool = False
    """Whether its layers also attend to the stack before it."""


class Architecture(nn.Module):
    """Joins embedding, stacks and head, and decides what is causal. Subclass `plugformer.Model`."""

    roles: ClassVar[tuple[StackRole, ...]]
