"""Layers whose first weights come from the model's `init`, seeded by their path in the model."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torch import Tensor, nn

from plugformer.components.kernels.matmul import linear
from plugformer.registry.contracts.parts import Role

_skipping = ContextVar("skip_init", default=False)


@contextmanager
def skip_init() -> Iterator[None]:
    """Leave new weights undrawn, for a caller that will draw or load them once their paths are known."""
    token = _skipping.set(True)
    try:
        yield
    finally:
        _skipping.reset(token)


class Linear(nn.Linear):
    """`nn.Linear` under the model's `init`, with a zero bias. `std` overrides the init; 0 starts it at zero."""

    graph_safe = True
    init_gain = 1.0
    """Multiplies the first weights. A block's constructor may set it in the sublayers that it is given."""

    def __init__(
        self, inputs: int, outputs: int, bias: bool = False, *, role: Role = "hidden", std: float | None = None
    ) -> None:
        super().__init__(inputs, outputs, bias)
        self.role: Role = role
        self.std = std

    def reset_parameters(self) -> None:
        if not _skipping.get():
            super().reset_parameters()
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class Table(nn.Embedding):
    """`nn.Embedding` under the model's `init`. `std` overrides the init."""

    graph_safe = True
    role: Role = "embedding"

    def __init__(self, rows: int, dim: int, *, std: float | None = None) -> None:
        super().__init__(rows, dim)
        self.std = std

    def reset_parameters(self) -> None:
        if not _skipping.get():
            super().reset_parameters()
