"""The forward-pass multipliers of a parametrization such as muP. As hooks, they reach parts of any class."""

from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor, nn

from plugformer.components.torch_internals import hooked

Place = tuple[Literal["logits", "scores", "branch"], str]
"""What is multiplied, and the path of the module in which that happens."""


class BuiltHook:
    """The base of the hooks that are part of a model: they have no state, and are rebuilt from its spec."""


@dataclass(frozen=True)
class Multiplier(BuiltHook):
    """A forward hook that multiplies a module's output, or a pre-hook that multiplies its first input."""

    factor: float

    def __call__(self, module: nn.Module, inputs: tuple[Any, ...], output: Tensor | None = None) -> Any:
        return (inputs[0] * self.factor, *inputs[1:]) if output is None else output * self.factor


def hooked_by_user(module: nn.Module) -> bool:
    """Whether it has a hook other than a `BuiltHook`."""
    return hooked(module, but=BuiltHook)
