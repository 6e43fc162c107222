"""The positional contract: any of an added embedding, a rotation and an attention bias."""

from collections.abc import Callable
from functools import partial

from torch import Tensor, nn

Rotation = Callable[[Tensor], Tensor]


class Positional(nn.Module):
    """A positional encoding. Override any of `embed`, `rotate` and `bias`, and compute angles in float32.

    One instance serves all the layers of a stack that choose it.

    ```python
    class LogDistance(plugformer.Positional):
        relative = True

        def bias(self, head, query, key):
            return -(key - query).abs().float().log1p()
    ```
    """

    limit: int | None = None
    """The number of positions it can encode, if that is finite."""
    relative = False
    """True if `bias` depends on the positions only through key - query. It is then tabulated, which is faster."""

    def embed(self, x: Tensor, positions: Tensor) -> Tensor:
        """Add positions, [batch or 1, length], to the stack's input, [batch, length, dim]."""
        return x

    def rotate(self, x: Tensor, positions: Tensor) -> Tensor:
        """Transform queries or keys, [batch, heads, length, head_dim], by their positions, [batch or 1, length]."""
        return x

    def rotation(self, positions: Tensor) -> Rotation:
        """Return `rotate` with one pass's positions bound. Override it too, to compute tables once for all layers."""
        return partial(self.rotate, positions=positions)

    def bias(self, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        """What to add to a scaled score, as ALiBi does: pointwise over integer tensors that broadcast. It may be
        learned."""
        return query.new_zeros(()).float()

    def calls_layers(self) -> bool:
        """Return True if `bias` calls a module, which keeps it out of compiled GPU kernels."""
        return False

    def too_long(self, length: int) -> str:
        """The error message for a sequence that is beyond `limit`. It should name a way forward."""
        return (
            f"A sequence of {length} tokens is beyond the learned positions of max_length={self.limit}. "
            f"Shorten it, build with max_length={length}, or use a positional with no limit, such as rope."
        )

    def forward(self, *arguments: Tensor, method: str) -> Tensor:
        """For the framework: `embed`, `rotate` or `bias` as a call of the module, so that its hooks run."""
        if method == "rotate":  # a subclass may define `rotation` alone
            x, positions = arguments
            return self.rotation(positions)(x)
        out: Tensor = getattr(self, method)(*arguments)
        return out

    @classmethod
    def provides(cls) -> frozenset[str]:
        """For the framework: which of "embedding", "rotation" and "bias" this class defines."""
        methods = {"embed": "embedding", "rotate": "rotation", "rotation": "rotation", "bias": "bias"}
        return frozenset(use for name, use in methods.items() if getattr(cls, name) is not getattr(Positional, name))
