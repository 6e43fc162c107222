"""The positional contract: any of an added embedding, a rotation and a score bias."""

from collections.abc import Callable
from functools import partial

from torch import Tensor, nn

Rotation = Callable[[Tensor], Tensor]


class Positional(nn.Module):
    """Override the methods that apply. One instance serves all the layers of a stack that choose it."""

    limit: int | None = None
    """The number of positions it can encode, if that is finite."""
    relative = False
    """True if `bias` depends on positions only through key - query, so that it can be tabulated by distance."""

    def embed(self, x: Tensor, positions: Tensor) -> Tensor:
        """The stack's input [batch, length, dim] with positions [batch or 1, length] worked in."""
        return x

    def rotate(self, x: Tensor, positions: Tensor) -> Tensor:
        """Queries or keys [batch, heads, length, head_dim] transformed by positions [batch or 1, length]."""
        return x

    def rotation(self, positions: Tensor) -> Rotation:
        """`rotate` for one pass. Override it too to compute tables once for every layer."""
        return partial(self.rotate, positions=positions)

    def bias(self, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        """What to add to a scaled score. Pointwise over integer tensors that broadcast."""
        return query.new_zeros(()).float()

    def calls_layers(self) -> bool:
        """Whether `bias` would now call a layer that is not plain, which a compiled GPU kernel cannot do."""
        return False

    @classmethod
    def provides(cls) -> frozenset[str]:
        """Which of "embedding", "rotation" and "bias" this class defines."""
        methods = {"embed": "embedding", "rotate": "rotation", "rotation": "rotation", "bias": "bias"}
        return frozenset(use for name, use in methods.items() if getattr(cls, name) is not getattr(Positional, name))
