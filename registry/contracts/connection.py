"""The connection contract: one change to the residual stream."""

from typing import Any, ClassVar

from torch import Tensor, nn

from plugformer.registry.contracts.attention import Branch, Context
from plugformer.registry.contracts.optional import Stateful

METHODS = ("before_layer", "join", "modify_input", "after_layer")
"""The methods of a connection, in the order in which a layer reaches them."""


class Connection(nn.Module, Stateful):
    """One change to the residual stream, such as hyper-connections. It combines with any block and any others.

    Override the methods that apply. Each layer has an instance of its own. Its constructor may take `sublayers` and
    `branches`, the names that `modify_input` and `join` will be given, and `first`, which is true in the first layer of
    the stack that has it. To keep state in the cache, pass `self` to `context.load` and `context.store`.

    ```python
    class HalfSteps(plugformer.Connection):
        def join(self, name, x, branch, context):
            return x + branch(x) / 2
    ```
    """

    priority: ClassVar[float] = 0
    """A layer's connections run from the lowest priority to the highest, and then in the order of their names."""
    streams = 1
    """Above 1, the residual stream is widened to that many copies, and averaged again where such layers end. This
    connection's `x` is then [batch, length, streams, dim], and it runs first. A layer can have only one such."""
    changes: ClassVar[tuple[str, ...]] = ()
    """For the framework: which of `METHODS` this class overrides."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.changes = tuple(name for name in METHODS if getattr(cls, name) is not getattr(Connection, name))

    def before_layer(self, x: Tensor, context: Context) -> Tensor:
        """Change the stream, [batch, length, dim], as it enters the layer.

        Beside a connection with several `streams`, `x` is their mean, and the change is added to each.
        """
        return x

    def join(self, name: str, x: Tensor, branch: Branch, context: Context) -> Tensor:
        """Return the stream after the residual branch `name`. Call `branch` once, on [batch, length, dim].

        A branch is a sublayer with the block's norms and dropout around it. Several joins nest: the next connection
        gets what this one passes to `branch` as its `x`, and `branch` returns the change that it made to that.
        """
        return x + branch(x)

    def modify_input(self, name: str, x: Tensor, context: Context) -> Tensor:
        """Change what the sublayer `name` is given, [batch, length, dim], after any norm of the block's."""
        return x

    def after_layer(self, x: Tensor, context: Context) -> Tensor:
        """Change the stream as it leaves the layer, as `before_layer` does on the way in."""
        return x

    def branch_ends(self) -> list[nn.Module]:
        """Its own modules whose outputs it adds to the stream in every layer, which a parametrization scales."""
        return []

    def forward(self, *arguments: Any, method: str) -> Any:
        """For the framework: one of the methods above as a call of the module, so that its hooks run."""
        return getattr(self, method)(*arguments)
