"""Recording a function's tensor operations, to replay them without the Python around them.

It is to a CPU what a CUDA graph is to a GPU, and asks the same: shapes and control flow must not depend on values.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from plugformer.components.modes import unreadable
from plugformer.components.replay.guards import TraceGuard
from plugformer.components.torch_internals import transformed

ABOUT_SHAPE = {"__get__", "__len__", "dim", "size", "stride", "numel", "is_floating_point", "promote_types"}
"""Calls that give something other than a tensor, and yet read no value."""
MAY_DO_NOTHING = {Tensor.to, Tensor.float, Tensor.long, Tensor.bool, Tensor.contiguous, F.dropout}
VIEWS = {"__get__", "__getitem__", "view", "unflatten", "permute", "transpose", "expand"}


class Tape(TorchFunctionMode):
    """Runs `function(given)` once, which gives `result`. Tensors that it did not make are replayed by reference."""

    def __init__(self, function: Callable[[Tensor], Tensor], given: Tensor) -> None:
        super().__init__()
        self.lines: list[str] = []
        self.constants: dict[str, Any] = {}
        self.names = {id(given): "given"}
        self.alive = [given]
        self.faithful, self.guard = True, TraceGuard()  # type: ignore[no-untyped-call]
        with self.guard, self, unreadable():
            self.result = function(given)
        self.faithful &= not self.guard.violated
        self.lines.append(f"return {self._expression(self.result)}")
        self.alive.clear()

    def program(self) -> Callable[[Tensor], Tensor] | None:
        """The operations as one straight-line function; None if a replay might differ from a call."""
        if not self.faithful:
            return None
        scope = dict(self.constants)
        lines = ["def replay(given):", *self.lines]
        last_use = {name: index for index, line in enumerate(lines) for name in re.findall(r"\bt\d+\b", line)}
        for name, index in last_use.items():
            lines[index] += f"; del {name}"
        exec("\n    ".join(lines), scope)  # the text holds names made here, and no value
        replay: Callable[[Tensor], Tensor] = scope.pop("replay")
        return replay

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.guard.expecting = True
        out = func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        self.guard.expecting = False
        if name != "__setitem__" and not _tensors_in(out):
            self.faithful &= name in ABOUT_SHAPE
        elif torch.is_autocast_enabled("cpu") or transformed():  # a replay has neither
            self.faithful = False
        elif not (func in MAY_DO_NOTHING and out is args[0]) and not (name in VIEWS and self._fixed(args, out)):
            arguments = [
                *map(self._expression, args),
                *(f"{key}={self._expression(value)}" for key, value in kwargs.items()),
            ]
            call = f"{self._constant(func)}({', '.join(arguments)})"
            if args and out is args[0] and name.endswith("_") and not name.startswith("_"):  # in place
                self.lines.append(call)
            elif isinstance(out, tuple | list):
                targets = "".join(f"{self._name(each)}, " for each in out)
                self.lines.append(f"{targets} = {call}")
            else:
                self.lines.append(f"{self._name(out)} = {call}")
        return out

    def _fixed(self, args: Sequence[Any], out: Tensor) -> bool:
        """Whether `out` is a view of a tensor that outlives the call, and so need not be taken again."""
        if id(args[0]) in self.names or _tensors_in(args[1:]):
            return False
        return bool(out.untyped_storage().data_ptr() == args[0].untyped_storage().data_ptr())

    def _expression(self, value: Any) -> str:
        if id(value) in self.names:
            return self.names[id(value)]
        if type(value) in (tuple, list):
            inside = "".join(f"{self._expression(each)}, " for each in value)
            return f"({inside})" if type(value) is tuple else f"[{inside}]"
        return self._constant(value)

    def _constant(self, value: Any) -> str:
        name = f"c{id(value)}"
        self.constants[name] = value
        return name

    def _name(self, value: Any) -> str:
        if not isinstance(value, Tensor):
            return "_"
        self.alive.append(value)  # so that no later object takes its id
        self.names[id(value)] = name = f"t{len(self.alive)}"
        return name


def _tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, tuple | list):
        return [tensor for each in value for tensor in _tensors_in(each)]
    return [value] if isinstance(value, Tensor) else []
