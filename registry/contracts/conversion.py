"""Weight conversion: how a part that is swapped into a pretrained model takes over the stored weights."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from torch import Tensor, nn


@dataclass(frozen=True)
class Conversion:
    """How to compute one of a part's tensors from a stored tensor."""

    source: str
    """The stored tensor's name in the whole model's `state_dict`."""
    how: str
    """A few words for the log."""
    apply: Callable[[Tensor], Tensor]
    """From the stored tensor to the new one. If it gives too few rows, the rest are freshly initialised. It is also
    called on meta tensors."""


Conversions = Iterator[tuple[str, Conversion]]
"""Pairs of a target's name in the model's `state_dict` and its conversion. One is skipped if its source or its target
does not exist."""


@dataclass(frozen=True)
class Swap:
    """The stored model and the new one, as `weight_conversions` is shown them. Both are on the meta device."""

    path: str
    """The module's name in the model."""
    old: nn.Module | None
    """The module that the stored model has at this path."""
    old_model: Any
    new_model: Any
    before: Mapping[str, Tensor]
    """The stored model's tensors, by name."""
    after: Mapping[str, Tensor]
    """The new model's tensors, by name."""

    def keep_rows(self, *names: str) -> Conversions:
        """Conversions that keep the first rows of this module's tensors, where their first axis has grown or shrunk."""
        for name in (f"{self.path}.{name}" for name in names):
            if name in self.before and name in self.after:
                before, after = self.before[name].shape, self.after[name].shape
                if before[:1] != after[:1] and before[1:] == after[1:]:
                    yield name, _first_rows(name, before[0], after[0])


@runtime_checkable
class ConvertsWeights(Protocol):
    def weight_conversions(self, swap: Swap) -> Conversions:
        """Yield `(name, Conversion(source, how, apply))` for each of its tensors that follows from a stored one.

        This is called when the part is swapped into a `pretrained=` model. Names are those of the whole model's
        `state_dict`. Any other tensor is kept if its name and shape match, and is otherwise freshly initialised.
        """


def _first_rows(source: str, before: int, after: int) -> Conversion:
    how = f"first {min(before, after):,} rows kept"
    if after > before:
        how += f", {after - before:,} new"
    return Conversion(source, how, lambda tensor: tensor[:after])
