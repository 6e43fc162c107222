"""What some modules held at one moment, for work that is done again later: a replayed step, or a recomputed tile."""

from itertools import chain
from typing import Any

from torch import Tensor, nn

from plugformer.components.kernels.torch_internals import registries


class Snapshot:
    """It refers to their tensors, children, hooks and attributes, and copies no numbers."""

    def __init__(self, *roots: nn.Module | None) -> None:
        modules = [module for root in roots if root is not None for module in root.modules()]
        self.live = [held for module in modules for held in (vars(module), *registries(module))]
        self.kept = [dict(held) for held in self.live]
        self.views = [held.values() for held in self.live]
        self.identities = self._identities()

    def changed(self) -> bool:
        return self._identities() != self.identities

    def __enter__(self) -> None:
        """The modules as they were. `functional_call` has taken its tensors away again before the backward pass."""
        self.displaced = [dict(held) for held in self.live] if self.changed() else []
        self._fill(self.kept if self.displaced else [])

    def __exit__(self, *error: object) -> None:
        self._fill(self.displaced)

    def _identities(self) -> list[int]:
        return list(map(id, chain.from_iterable(self.views)))

    def _fill(self, contents: list[dict[Any, Any]]) -> None:
        for held, content in zip(self.live, contents, strict=False):
            held.update(content)
            for key in held.keys() - content.keys():
                del held[key]


class WeightSnapshot(Snapshot):
    """Also notices a tensor that is given other memory, as by `weight.data = ...` or `.to()`, and global hooks."""

    def __init__(self, model: nn.Module) -> None:
        self.tensors: list[Tensor] = [*model.parameters(), *model.buffers()]
        self.global_hooks = registries(None)
        super().__init__(model)

    def _identities(self) -> list[int]:
        return [*super()._identities(), *map(Tensor.data_ptr, self.tensors), *map(len, self.global_hooks)]
