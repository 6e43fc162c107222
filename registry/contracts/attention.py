"""The attention contract: a layer that mixes tokens, and the context through which it sees the pass."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor, nn

from plugformer.registry.contracts.optional import Counting, Shapes, Stateful, Tensors
from plugformer.registry.contracts.score_mod import Rule

__all__ = ["STAGES", "Attention", "Context", "Heads", "Shapes", "Tensors"]

STAGES = ("query", "key", "value", "scores", "output")
"""What a modifier can change."""


@dataclass(frozen=True)
class Heads:
    """The shape of what an attention hands to `Context.attend`."""

    query: int
    key_value: int
    key_width: int
    value_width: int
    rotary_width: int


class Context(ABC):
    """One layer's view of one forward pass. It hides the cache, the pattern, the positional and the backend.

    Only the core is abstract, so that a wrapper around a context need not define the rest.
    """

    mask: Tensor | None
    """[batch, length], true at real tokens; None when there is no padding."""
    starts: Tensor | None
    """[batch, length], true at the first real token of each document; None when rows are not packed."""
    order: Tensor
    """[batch or 1, length]: how many real tokens come before each in its document, cached ones included."""
    tokens: Tensor | None = None
    """This chunk's ids, [batch, length]; None for pixels."""
    cross: "Context | None" = None
    """What a block passes to its cross-attention."""
    modified: frozenset[str] = frozenset()
    """Which of `STAGES` this layer's modifiers change."""

    @abstractmethod
    def rotate(self, x: Tensor) -> Tensor:
        """Apply the positional's rotation, if any, to this pass's [batch, heads, length, rotary_width]."""

    @abstractmethod
    def recall(self, x: Tensor, project: Callable[[Tensor], Tensors]) -> Tensors:
        """The KV cache: the tensors named in `Attention.history`, for every token that may be attended to.

        `project` maps [batch, length, dim] to [batch, heads, length, width] tensors. In self-attention it is
        applied to `x` and joined to the cached past; in cross-attention, once, to the source.
        A tensor of width 1, such as a running sum for `key_data`, is never rounded below float32.
        """

    @abstractmethod
    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *,
        scale: float | None = None,
        dropout: float = 0.0,
        score_mod: Rule | None = None,
        query_data: Mapping[str, Tensor] | None = None,
        key_data: Mapping[str, Tensor] | None = None,
        return_lse: bool = False,
    ) -> Any:
        """softmax(score_mod(scale query key^T) + bias) value over the visible keys, all [batch, heads, length, width].

        `score_mod(score, query, key)` is pointwise, and gets scores in float32 or better. `query` and `key` hold
        "position", the entries of `query_data` [batch, heads or 1, queries] and of `key_data` [batch, key heads,
        query heads or 1, keys], and `query` also "head". With `return_lse` the result is a pair, whose second is the
        log of the softmax's denominator: [batch, heads, queries] in float32 or better, -inf where no key is visible.
        """

    @abstractmethod
    def load(self, owner: Stateful | None = None, /) -> Tensors:
        """The tensors named in `owner.state()`, as the previous chunk left them; zeros at the start.

        The owner is the attention unless another module of the layer is given.
        """

    @abstractmethod
    def store(self, owner: Stateful | None = None, /, **state: Tensor) -> None:
        """Keep state for the next chunk. This may overwrite what `load` returned. Without a cache it does nothing."""

    @abstractmethod
    def add_loss(self, loss: Tensor) -> None:
        """Add a scalar to the output's `aux_loss`, which training adds to the task's loss."""

    def scores(self, query: Tensor, key: Tensor, scale: float | None = None) -> Tensor:
        """scale query key^T + bias as [batch, heads, queries, keys], in quadratic memory. Keys come oldest first.

        Hidden keys have -inf, and for a padded query that is every key: `plugformer.masked_softmax` allows for it.
        """
        raise NotImplementedError

    def scan(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        log_decay: Tensor,
        state: Tensor,
        *,
        beta: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """A causal linear recurrence, as `Recurrence` defines it: its outputs, and its state after this chunk.

        It skips padding and restarts at each document.
        """
        raise NotImplementedError

    def add_row_losses(self, losses: Tensor) -> None:
        """`add_loss` for one loss in each row, [batch]. Rows count by their targets, as in the task's own loss, so the
        total is the same however a batch is cut up among ranks or accumulated passes."""
        self.add_loss(losses.mean())

    def weigh(self, weights: Tensor, value: Tensor, *, dropout: float = 0.0) -> Tensor:
        """weights @ value, for weights made from `scores` and for any number of value heads."""
        raise NotImplementedError

    def recall_from(self, layer: int) -> Tensors:
        """What `recall` gave the attention of an earlier layer of this stack."""
        raise NotImplementedError

    def publish(self, name: str, tensor: Tensor) -> None:
        """Leave a tensor for later layers of this stack, in this pass."""
        raise NotImplementedError

    def read(self, name: str) -> Tensor | None:
        """The latest tensor published under `name`, if there is one."""
        raise NotImplementedError

    def count(self, owner: Counting, /, **counts: Tensor) -> None:
        """Add to the sums that `owner.after_update` will be given. Leave out the padding, by `mask`."""
        raise NotImplementedError

    def modify(self, stage: Literal["query", "key", "value", "output"], tensor: Tensor, x: Tensor) -> Tensor:
        """Pass queries or keys through the layer's modifiers, before rotating them. `x` is the attention's input.

        `recall` does this for a tensor named "value", and `attend` for the scores and, unless the attention
        `combines_outputs`, the output.
        """
        return tensor


class Attention(nn.Module, Stateful, ABC):
    """Mixes tokens and owns the weights that do so."""

    uses = frozenset({"pattern", "bias", "rotation", "source"})
    """What it honours. `attend` brings the pattern and the bias, `rotate` the rotation, and `recall` the source
    that cross-attention needs. An override that depends on anything else is refused."""
    heads: Heads | None = None
    """None for a mixer that never calls `attend`."""
    modifiable = frozenset(STAGES)
    """What modifiers may change in it."""
    combines_outputs = False
    """True if it attends more than once, and passes the combined result through `Context.modify` itself."""
    parametrized_scale = 1.0
    """Set by the model's parametrization. `Context.attend` and `Context.scores` multiply their scale by it."""
    scan_kernel = "auto"
    """The registered `scan` that serves its calls of `Context.scan`."""
    plain_attend = False
    """A claim that it calls neither `scores` nor `recall_from`, and `attend` with no `score_mod` or `return_lse`.
    A ring cache then need not sort its keys, nor a pass keep them for later layers."""

    @abstractmethod
    def forward(self, x: Tensor, context: Context) -> Tensor:
        """[batch, length, dim] to the same shape."""

    def history(self) -> Shapes:
        """The (heads, width) of each tensor that is cached per token."""
        if (heads := self.heads) is None:
            return {}
        return {"key": (heads.key_value, heads.key_width), "value": (heads.key_value, heads.value_width)}
