"""`capture=`: the outputs of modules, chosen by name, through hooks that last for one pass."""

import threading
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from plugformer.components.model.forward_pass import Record
from plugformer.components.model.output import Output
from plugformer.components.torch_internals import add_forward_hook, compiled_apart
from plugformer.registry.contracts.parts import Block
from plugformer.registry.contracts.positional import Positional
from plugformer.registry.errors import InputError, brief, suggest


class Capture:
    """One pass's capture. A module's second call is named with `#2`, as is a layer's second visit under `loops`."""

    def __init__(self, model: nn.Module, patterns: str | Sequence[str]) -> None:
        patterns = [patterns] if isinstance(patterns, str) else patterns
        if not isinstance(patterns, list | tuple) or not all(isinstance(pattern, str) for pattern in patterns):
            raise InputError(
                f"capture must be a list of names, as ['decoder.layers.*.attention'], not {brief(patterns)}."
            )
        named = {name: module for name, module in model.named_modules() if name}
        self.matches = [(pattern, _matching(pattern, tuple(named))) for pattern in patterns]
        self.modules = {name: named[name] for _, names in self.matches for name in names}
        for name in self.modules:
            _refuse_hidden(name, [named[path] for path in _paths_to(name)])
        around = {path: named[path] for name in self.modules for path in _paths_to(name)}
        self.layers = {path: module for path, module in around.items() if isinstance(module, Block)}
        self.outputs: dict[str, Any] = {}
        self.calls: dict[str, int] = {}
        """How often each has finished, by its name in the present visit of the layers around it."""
        self.ran: list[str] = []
        self.thread: int | None = None
        self.removers: list[Callable[[], None]] = []

    def run(self, forward: Callable[[], Output], record: Record, complete: bool) -> Output:
        """If the pass is `complete`, and not a cached chunk, each pattern must give something."""
        record.captured = tuple(self.modules.values())
        hooked_pass = partial(self._hooked_pass, forward)
        try:
            # A graph break within a `try` leaves this whole method to Python. The pass then runs eagerly, since graphs
            # that were compiled without the hooks would not notice them.
            out: Output = (hooked_pass if torch.compiler.is_compiling() else torch.compiler.disable(hooked_pass))()
        finally:
            self.thread = None  # a backward pass may put the modules back as they were, hooks and all
            for remove in self.removers:
                remove()
        for pattern, names in self.matches:
            if complete and not any(name in self.ran for name in names):
                raise InputError(f"capture holds {pattern}, but {names[0]} is not called in this pass.")
        out.captured = self.outputs
        return out

    def _hooked_pass(self, forward: Callable[[], Output]) -> Output:
        self.thread = None if torch.compiler.is_compiling() else threading.get_ident()
        for name, module in (self.layers | self.modules).items():
            self.removers.append(add_forward_hook(module, partial(self._keep, name)))
        return forward()

    def _keep(self, name: str, module: nn.Module, inputs: object, output: Any) -> Any:
        if not torch.compiler.is_compiling() and threading.get_ident() != self.thread:
            return None
        label = self._label(name)
        count = self.calls[label] = self.calls.get(label, 0) + 1
        if name not in self.modules:
            return None
        self.ran.append(name)
        # With these copies, what is kept lies on the way to the loss, and nothing changes it in place.
        kept = self.outputs[_numbered(label, count)] = output.clone() if isinstance(output, Tensor) else output
        return kept.clone() if isinstance(kept, Tensor) and kept.requires_grad else None

    def _label(self, name: str) -> str:
        """Such as `decoder.layers.0#2.attention`, as in `Output.kernels`."""
        parent, _, own = name.rpartition(".")
        if not parent:
            return name
        label = self._label(parent)
        return f"{_numbered(label, self.calls.get(label, 0) + 1) if parent in self.layers else label}.{own}"


def _numbered(label: str, call: int) -> str:
    return label if call == 1 else f"{label}#{call}"


def _paths_to(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[:count]) for count in range(1, len(parts) + 1)]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _matching(pattern: str, names: tuple[str, ...]) -> tuple[str, ...]:
    """A shell pattern, as in `train.freeze`. A `*` spans dots only if nothing matches otherwise, so that
    `decoder.layers.*.attention` leaves out `decoder.layers.0.norms.attention`."""
    found = tuple(name for name in names if fnmatchcase(name, pattern))
    if not found:
        raise InputError(f"capture holds {pattern}, which matches no module. {brief(suggest(pattern, names))}")
    return tuple(name for name in found if name.count(".") == pattern.count(".")) or found


def _refuse_hidden(name: str, lineage: list[nn.Module]) -> None:
    """`lineage` is the modules around it, and then itself."""
    if any(isinstance(module, Positional) and "bias" in module.provides() for module in lineage):
        raise InputError(f"capture cannot give {name}, which kernels compute tile by tile. Call its bias() yourself.")
    if any(compiled_apart(module) for module in lineage):
        raise InputError(f"capture cannot reach {name}, in a module that was compiled alone. Compile the whole model.")
