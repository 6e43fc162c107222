"""What a part of any kind may declare or define. None of it is required, so a plain `nn.Module` is still a part."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar, runtime_checkable

from torch import Tensor

Shapes = dict[str, tuple[int, ...]]
Tensors = dict[str, Tensor]

T = TypeVar("T")


@dataclass(frozen=True)
class Declarations:
    """The class attributes that are read before a component is built."""

    alternatives: tuple[str, ...] = ()
    """Options that say one thing in different ways. Setting one resets the others."""
    carries: tuple[str, ...] = ()
    """Options that keep their value in a swap to or from it, if the other component has them too."""
    check_with: tuple[Mapping[str, Any], ...] = ({},)
    """The sets of options that the conformance kit tries."""
    width_options: tuple[str, ...] = ("hidden",)
    """Options that hold a width, which a parametrization takes to have grown in step with `dim`."""
    gated: bool = False
    """For an activation: it is called as f(gate, value)."""
    graph_safe: bool = False
    """Its one-token step reads no value on the host and keeps no state in Python, so generation may replay it."""

    @classmethod
    def of(cls, component: type) -> "Declarations":
        declared = {name: getattr(component, name, default) for name, default in vars(cls()).items()}
        declared["graph_safe"] = claim(component, "graph_safe", False)
        return cls(**declared)


def claim(part: object, name: str, default: T) -> T:
    """An attribute by which a part, or its class, promises something about its code.

    A subclass that defines methods of its own, other than a constructor, must make the promise again.
    """
    own = () if isinstance(part, type) else (part,)
    for holder in (*own, *(part if isinstance(part, type) else type(part)).__mro__):
        members = getattr(holder, "__dict__", {})
        if name in members:
            promised: T = getattr(part, name)
            return promised
        if any(inspect.isfunction(member) and key != "__init__" for key, member in members.items()):
            break
    return default


class Float32(tuple[int, ...]):
    """A shape in `state()` or `history()` whose tensor is cached in float32 or better: `Float32([heads, width])`."""


class Stateful:
    """A base for any module in a layer that carries tensors from chunk to chunk, by `Context.load` and `store`."""

    def state(self) -> Shapes:
        """The shape of each tensor that is cached per row, whatever the length."""
        return {}


@runtime_checkable
class Counting(Protocol):
    """A module that reports sums through `Context.count`, and acts on them between updates."""

    def counters(self) -> Shapes:
        """The shape of each thing that it counts."""

    def after_update(self, counts: Tensors) -> Tensors | None:
        """Called on every rank after each update, without gradients, with the float64 sums over the whole batch.

        Any single numbers that it returns go in the run's log.
        """


@runtime_checkable
class ExtraFlops(Protocol):
    extra_flops: int
    """Added to the usual count of two FLOPs per token for each matrix weight; negative for idle experts."""


@runtime_checkable
class IdleParameters(Protocol):
    idle_parameters: int
    """How many of its parameters a token does not use, such as those of the experts that it is not sent to."""


@runtime_checkable
class TrainingOnly(Protocol):
    training_only: tuple[str, ...]
    """Its attributes that do not change what it computes in evaluation, and so do not stand in an export's way."""


@runtime_checkable
class OwnFlops(Protocol):
    def forward_flops(self, usual: float, length: int) -> float:
        """Its FLOPs per token in a sequence of `length`. `usual` is the usual count for it and all that it holds."""


@runtime_checkable
class ScaledByWidth(Protocol):
    """A `Table` whose rows, or a head whose input, is multiplied by a power of `dim`. A parametrization undoes that."""

    power_of_dim: float


@runtime_checkable
class SurrogateGradients(Protocol):
    surrogate_gradients: bool
    """True if its gradients are meant not to be its derivatives, as with a straight-through estimator."""


@runtime_checkable
class FixedLength(Protocol):
    """An embedding that makes the same number of tokens of every input."""

    length: int


@runtime_checkable
class PatchGrid(FixedLength, Protocol):
    """An embedding whose last tokens are a grid of patches, row by row. Learned positions are resampled to it."""

    grid: tuple[int, int]


@runtime_checkable
class GivesExamples(Protocol):
    """An embedding whose inputs are not token ids."""

    def example(self, rows: int) -> Tensor:
        """Random inputs, for the conformance kit."""
