"""Contracts for the parts around attention."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from plugformer.registry.contracts.attention import Attention, Context
from plugformer.registry.contracts.conversion import Conversion, Conversions, Swap
from plugformer.registry.contracts.optional import Counting
from plugformer.registry.contracts.tokenizer import Tokenizer

Factory = Callable[[int], nn.Module]
"""Makes the chosen norm or activation for a width."""
Role = Literal["embedding", "hidden", "residual", "head"]
"""What a weight does: looked up, inside a sublayer, writing to the residual stream, or giving outputs."""
Blocks = Callable[[int], nn.Module]
"""Makes that many layers like those of the last stack, with a final norm, for `LossContext.run`."""

IGNORED = -100
"""The target of a position that is not scored."""


class FeedForward(nn.Module, ABC):
    """Transforms each token alone. An activation whose class sets `gated = True` is called as f(gate, value)."""

    absent: ClassVar[bool] = False
    """True if it gives only zeros, so that a block may leave it out, and its norm with it."""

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

    def branch_ends(self) -> list[nn.Module]:
        """The modules whose outputs join the residual stream, for a parametrization to scale. Usually the sublayers."""
        return _sublayers(self)


def _sublayers(module: nn.Module) -> list[nn.Module]:
    if isinstance(module, Attention | FeedForward):
        return [] if isinstance(module, FeedForward) and module.absent else [module]
    return [found for child in module.children() for found in _sublayers(child)]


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

    def weight_conversions(self, swap: Swap) -> Conversions:
        """Tables called `tokens` and `segments` keep their rows when they grow or shrink."""
        return swap.keep_rows("tokens.weight", "segments.weight")


class LossContext(ABC):
    """A head's view of a training pass."""

    mask: Tensor | None
    """[batch, length], true at real tokens; None when there is no padding."""
    tokens: Tensor | None
    """The model's input ids, [batch, length]; None for pixels."""
    smoothing: float
    """The task's label smoothing."""

    @abstractmethod
    def ahead(self, values: Tensor, fill: int = IGNORED) -> Tensor:
        """For each of [batch, length], the value at the next real token of its document; `fill` if there is none."""

    @abstractmethod
    def embed(self, tokens: Tensor) -> Tensor:
        """The model's own embedding of [batch, length] ids."""

    @abstractmethod
    def run(self, blocks: nn.Module, x: Tensor) -> Tensor:
        """Call what the `blocks` factory made on [batch, length, dim], with this pass's padding and documents."""

    @abstractmethod
    def add_loss(self, loss: Tensor) -> None:
        """Add a scalar to the output's `aux_loss`, which is trained on and not reported. Give a mean per target."""

    @abstractmethod
    def count(self, owner: Counting, /, **counts: Tensor) -> None:
        """Add to the sums that `owner.after_update` will be given."""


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

    def loss_for_targets(self, hidden: Tensor, targets: Tensor, context: LossContext) -> Tensor:
        """What training minimises, summed over the targets that are not `IGNORED`. Override it for a loss of your own.

        Validation always scores the logits, so that `val_loss` means the same for every head.
        """
        return self.logit_loss(hidden, targets, context)

    def logit_loss(self, hidden: Tensor, targets: Tensor, context: LossContext) -> Tensor:
        """The summed cross-entropy of `forward`'s logits. Override it only to get the same number more cheaply."""
        return cross_entropy(self(hidden, context.mask), targets, context.smoothing)

    def has_own_loss(self) -> bool:
        return type(self).loss_for_targets is not Head.loss_for_targets

    def weight_conversions(self, swap: Swap) -> Conversions:
        """`output` and `bias` keep their rows in a resized vocabulary, and reordered labels keep theirs."""
        yield from swap.keep_rows("output.weight", "bias")
        before = swap.old_model.head.labels
        if before != self.labels and sorted(before) == sorted(self.labels):
            reorder = partial(_rows, [before.index(label) for label in self.labels])
            for path, module in self.named_modules(prefix=swap.path):
                if getattr(module, "role", None) == "head":
                    for name in (f"{path}.weight", f"{path}.bias"):
                        yield name, Conversion(name, "rows reordered by label", reorder)


def perplexity(loss: float) -> float:
    """exp(loss), held below the largest float."""
    return math.exp(min(loss, 700))


def cross_entropy(logits: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
    """In nats and in float32 or better, summed over the targets that are not `IGNORED`."""
    logits = logits.flatten(0, -2).to(torch.promote_types(logits.dtype, torch.float32))
    return F.cross_entropy(logits, targets.flatten(), ignore_index=IGNORED, reduction="sum", label_smoothing=smoothing)


def _rows(order: list[int], tensor: Tensor) -> Tensor:
    return tensor[order]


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
