"""The modifier contract: one change to softmax attention, which goes with any head layout and with other modifiers."""

from typing import ClassVar

from torch import Tensor, nn

from plugformer.registry.contracts.attention import STAGES, Context
from plugformer.registry.contracts.optional import Shapes, Stateful
from plugformer.registry.contracts.score_mod import ScoreMod


class Modifier(nn.Module, Stateful):
    """Override the methods that apply. `x` is the attention's input, and the rest are [batch, heads, length, width].

    Each modifier has a context of its own, so the names that it recalls and stores cannot clash with another's.
    """

    priority: ClassVar[float] = 0
    """A layer's modifiers run from the lowest priority to the highest, and then in the order of their names."""
    needs_lse: ClassVar[bool] = False
    """Whether `modify_output` reads `lse`, which rules out the fused kernels. It then acts on each softmax's own
    result, before the modifiers that do not."""

    def modify_query(self, query: Tensor, x: Tensor, context: Context) -> Tensor:
        """Before the rotation."""
        return query

    def modify_key(self, key: Tensor, x: Tensor, context: Context) -> Tensor:
        """This chunk's keys, before they are rotated and cached."""
        return key

    def modify_value(self, value: Tensor, x: Tensor, context: Context) -> Tensor:
        """This chunk's values, before they are cached."""
        return value

    def modify_scores(self, x: Tensor, context: Context) -> ScoreMod:
        """A pointwise rule and its data, as `Context.attend` takes them."""
        return ScoreMod(lambda score, query, key: score)

    def modify_output(self, out: Tensor, lse: Tensor | None, x: Tensor, context: Context) -> Tensor:
        """Before the heads are merged. With `needs_lse`, `lse` is what `Context.attend` returned; else None."""
        return out

    def history(self) -> Shapes:
        """The (heads, width) of each tensor that it recalls."""
        return {}

    @classmethod
    def changes(cls) -> frozenset[str]:
        """Which of "query", "key", "value", "scores" and "output" this class modifies."""
        return frozenset(s for s in STAGES if getattr(cls, f"modify_{s}") is not getattr(Modifier, f"modify_{s}"))
