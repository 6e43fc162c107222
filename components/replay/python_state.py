"""The state that parts keep in Python. A replay neither reads nor changes it, so it must stay as it was recorded."""

import random
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from itertools import chain
from types import ModuleType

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
    """The attributes of a model's modules and of some other parts, with the containers and objects in them."""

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
    """Live views of all that a part holds, its class's attributes included."""
    if id(type(part)) not in seen:
        seen.add(id(type(part)))
        yield vars(type(part)).values()
    yield from _inside(vars(part), DEPTH, seen)


def _inside(value: object, depth: int, seen: set[int]) -> Iterator[Collection[object]]:
    if not depth or id(value) in seen or callable(value) or isinstance(value, Tensor | ModuleType):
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
