"""The modifier contract: one change to softmax attention."""

from typing import Any, ClassVar

from torch import Tensor, nn

from plugformer.registry.contracts.attention import STAGES, Context
from plugformer.registry.contracts.optional import Shapes, Stateful
from plugformer.registry.contracts.score_mod import ScoreMod


class Modifier(nn.Module, Stateful):
    """One change to softmax attention, such as a soft cap or a gate. It combines with any head layout and any others.

    Override the methods that apply. `x` is the attention's input, [batch, length, dim]; the other tensors are [batch,
    heads, length, width]. Each modifier has its own `Context`, so the names that it caches cannot clash with another's.
    `owns_keys` is false in a layer that takes its keys and values from an earlier one.

    ```python
    class ClipValues(plugformer.Modifier):
        def modify_value(self, value, x, context):
            return value.clamp(-8, 8)
    ```
    """

    priority: ClassVar[float] = 0
    """A layer's modifiers run from the lowest priority to the highest, and then in the order of their names."""
    needs_lse: ClassVar[bool] = False
    """Whether `modify_output` reads `lse`, the log-sum-exp of the scores, which rules out the fused kernels. It then
    acts on the result of each softmax, before the modifiers that do not."""

    def modify_query(self, query: Tensor, x: Tensor, context: Context) -> Tensor:
        """Change the queries, before they are rotated."""
        return query

    def modify_key(self, key: Tensor, x: Tensor, context: Context) -> Tensor:
        """Change this chunk's keys, before they are rotated and cached."""
        return key

    def modify_value(self, value: Tensor, x: Tensor, context: Context) -> Tensor:
        """Change this chunk's values, before they are cached."""
        return value

    def modify_scores(self, x: Tensor, context: Context) -> ScoreMod:
        """Return a `ScoreMod`, which is applied after the attention's own."""
        return ScoreMod(lambda score, query, key: score)

    def modify_output(self, out: Tensor, lse: Tensor | None, x: Tensor, context: Context) -> Tensor:
        """Change the output, before the heads are merged. `lse` is None unless `needs_lse` is set."""
        return out

    def history(self) -> Shapes:
        """The (heads, width) of each tensor that it caches per token, through `Context.recall`."""
        return {}

    def forward(self, *arguments: Any, method: str) -> Any:
        """For the framework: one of the `modify_` methods as a call of the module, so that its hooks run."""
        return getattr(self, method)(*arguments)

    @classmethod
    def changes(cls) -> frozenset[str]:
        """For the framework: which of `STAGES` this class modifies."""
        return frozenset(
            stage for stage in STAGES if getattr(cls, f"modify_{stage}") is not getattr(Modifier, f"modify_{stage}")
        )
