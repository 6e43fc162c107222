"""The state that parts keep in Python. A replay neither reads nor changes it, so it must stay as it was recorded."""

import random
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from itertools import chain
from types import CellType, FunctionType, ModuleType

import numpy as np
import torch
from torch import Tensor, nn

from plugformer.components.snapshot import Contents, WeightSnapshot
from plugformer.components.torch_internals import has_gradient_hooks

DEPTH, LARGEST = 3, 1000
"""How far into a part's attributes to look, and the most items in a container that is looked into."""
GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator, Iterator)
"""Their state changes where no comparison of attributes can see it."""


class PythonState:
    """What a model's modules and some other parts can read: their attributes, their classes', and the variables that
    their methods name, with the containers and objects in all those."""

    def __init__(self, model: nn.Module, others: Mapping[str, object]) -> None:
        parts: dict[str, object] = {path or "the model": module for path, module in model.named_modules()}
        seen: set[int] = set()
        held = {name: list(_holders(part, seen)) for name, part in (parts | dict(others)).items()}
        self.of_parts = {name: Contents(holders) for name, holders in held.items()}
        self.of_all = Contents(list(chain.from_iterable(held.values())))
        self.weights, self.parameters = WeightSnapshot(model), list(model.parameters())
        self.flags = self._flags()

    def changed(self) -> str | None:
        """The name of a part that has changed, if any has."""
        if self.of_all.changed():
            return next(name for name, contents in self.of_parts.items() if contents.changed())
        return "the model" if self.weights.changed() or self._flags() != self.flags else None

    def with_generator(self) -> str | None:
        """The name of a part that holds a random generator or an iterator, if any does."""
        held = ((name, value) for name, contents in self.of_parts.items() for value in contents.values)
        return next((name for name, value in held if isinstance(value, GENERATORS)), None)

    def tensors(self) -> list[Tensor]:
        """The buffers, and any other tensors on a GPU that are not parameters."""
        found = {id(value): value for value in self.of_all.values if type(value) is Tensor and value.is_cuda}
        return list(found.values())

    def _flags(self) -> list[tuple[bool, bool]]:
        return [(parameter.requires_grad, has_gradient_hooks(parameter)) for parameter in self.parameters]


def _holders(part: object, seen: set[int]) -> Iterator[Collection[object]]:
    """Live views of all that a part can read."""
    yield from _inside(vars(part), DEPTH, seen)
    for kind in type(part).__mro__:
        if id(kind) not in seen and kind.__module__.partition(".")[0] not in ("torch", "builtins"):
            seen.add(id(kind))
            methods = [f for name, f in vars(kind).items() if isinstance(f, FunctionType) and name != "__init__"]
            for holder in (vars(kind).values(), *filter(None, map(_Variables, methods))):
                yield holder
                for item in holder:
                    yield from _inside(item, DEPTH - 1, seen)


class _Variables(Collection[object]):
    """A live view of the global and enclosed variables that a function names, but for modules and functions."""

    def __init__(self, function: FunctionType) -> None:
        self.scope = function.__globals__
        self.names = [name for name in function.__code__.co_names if name in self.scope and _is_data(self.scope[name])]
        self.cells = [cell for cell in function.__closure__ or () if _is_data(_content(cell))]

    def __iter__(self) -> Iterator[object]:
        return chain(map(self.scope.get, self.names), map(_content, self.cells))

    def __len__(self) -> int:
        return len(self.names) + len(self.cells)

    def __contains__(self, value: object) -> bool:
        return any(value is each for each in self)


def _content(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # the variable has no value yet
        return None


def _is_data(value: object) -> bool:
    return not callable(value) and not isinstance(value, ModuleType)


def _inside(value: object, depth: int, seen: set[int]) -> Iterator[Collection[object]]:
    if not depth or id(value) in seen or not _is_data(value) or isinstance(value, Tensor):
        return
    items: Collection[object]
    if isinstance(value, dict):
        items = value.values()
    elif isinstance(value, list | tuple | set | deque):
        items = value
    elif hasattr(value, "__dict__"):
        items = vars(value).values()
    else:
        return
    seen.add(id(value))
    if len(items) <= LARGEST:
        yield items
        for item in list(items):
            yield from _inside(item, depth - 1, seen)
