from functools import partial

from torch import Tensor

import plugformer


class Hourglass(plugformer.Block):
    """x + hold(inner(x) - x): layers on boundary bytes alone, each result held until the next (Nawrot et al. 2022).

    A boundary is every `every`-th byte of a document. With `boundary` it is each byte of that value instead, such as 32
    for a space (SpaceByte, Slagle 2024), and `every` is their usual distance, for the counted FLOPs. Put it between
    plain layers, which read all the bytes: `depth=3 layers.1.block=hourglass`.
    """

    residual_branches = ("inner",)
    check_with = ({}, {"boundary": 3})

    def __init__(
        self,
        dim: int,
        blocks: plugformer.Blocks,
        *,
        layers: plugformer.Count = 2,
        every: plugformer.Count = 4,
        boundary: plugformer.Index | None = None,
    ) -> None:
        super().__init__()
        self.every, self.boundary = every, boundary
        self.inner, self.hold = blocks(layers, share=1 / every), plugformer.ForwardFill(dim)

    def forward(self, x: Tensor, context: plugformer.Context) -> Tensor:
        return context.residual("inner", x, partial(self.update, context))

    def update(self, context: plugformer.Context, x: Tensor) -> Tensor:
        if self.boundary is None:
            boundaries = context.order % self.every == 0
        else:
            boundaries = (context.tokens == self.boundary) | (context.order == 0)
        return self.hold(context.run(self.inner, x, only=boundaries) - x, boundaries, context)
