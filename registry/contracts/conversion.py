"""How a part takes over stored weights when `pretrained=` is given another composition than it was trained in."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from torch import Tensor, nn


@dataclass(frozen=True)
class Conversion:
    source: str
    """The stored tensor's name in the whole model's `state_dict`."""
    how: str
    """A few words for the log."""
    apply: Callable[[Tensor], Tensor]
    """It may give fewer rows than the target has, and the rest are drawn anew. It is also called on meta tensors."""


Conversions = Iterator[tuple[str, Conversion]]
"""Each with its target's name in the whole model's `state_dict`. One whose source or target is absent is skipped."""


@dataclass(frozen=True)
class Swap:
    """One module's place in the stored model and in the new one. Both are on the meta device."""

    path: str
    old: nn.Module | None
    """What the stored model has at this path."""
    old_model: Any
    new_model: Any
    before: Mapping[str, Tensor]
    """The stored model's tensors by name."""
    after: Mapping[str, Tensor]

    def keep_rows(self, *names: str) -> Conversions:
        """For tensors of this module that may have grown or shrunk along their first axis."""
        for name in (f"{self.path}.{name}" for name in names):
            if name in self.before and name in self.after:
                before, after = self.before[name].shape, self.after[name].shape
                if before[:1] != after[:1] and before[1:] == after[1:]:
                    yield name, _first_rows(name, before[0], after[0])


@runtime_checkable
class ConvertsWeights(Protocol):
    def weight_conversions(self, swap: Swap) -> Conversions:
        """How its tensors follow from stored ones. Any other is kept if its name and shape match, or else is new."""


def _first_rows(source: str, before: int, after: int) -> Conversion:
    how = f"first {min(before, after):,} rows kept" + (f", {after - before:,} new" if after > before else "")
    return Conversion(source, how, lambda tensor: tensor[:after])
