"""Where a KV cache keeps each token: in a full buffer that holds them all, or in a ring buffer for a sliding window.

Cached tensors are [batch, heads, slots, width]. A layout also keeps `slot_info`, which says which token is in each
slot. The same code writes both, so the two cannot disagree.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from plugformer.registry.contracts.attention import Tensors
from plugformer.registry.contracts.pattern import Reach
from plugformer.registry.contracts.sight import Span

Join = Callable[[Tensors, str, Tensor], Tensor]
"""Stores a chunk's tensor under a name, and returns that tensor for all the keys of this pass."""
ORDER, REAL, DOCUMENT = 0, 2, 3
"""Columns of `slot_info`, which holds the fields of a `Span`."""


@dataclass(frozen=True)
class Keys:
    """The keys of one pass."""

    span: Span
    offset: int | None
    join: Join
    evicts: bool = False
    """Whether older keys are dropped, as in a ring buffer."""


@dataclass(frozen=True)
class Cursor:
    """How far a cache has been filled."""

    column: Tensor
    filled: int | None
    """The same number on the host; None in a static cache, whose steps must not depend on it."""
    padded: bool
    horizon: int
    """No column from here on is filled yet, this chunk's included. Every slot before it is in view."""


def writable(store: Tensors, name: str) -> Tensor:
    """The tensor to update in place; a copy while gradients are on, so that they flow through the cache."""
    if torch.is_grad_enabled():
        store[name] = store[name].clone()
    return store[name]


class Layout(ABC):
    ordered = False
    """Whether its keys must be sorted before they are handed out."""

    def __init__(self, slots: int, batch: int, device: torch.device) -> None:
        self.slots = slots
        self.tensors = {"slot_info": torch.zeros(batch, 1, slots, 5, dtype=torch.int32, device=device)}

    @abstractmethod
    def place(self, span: Span, cursor: Cursor) -> tuple[Join, int | None, bool]:
        """How to store this chunk, its offset among the keys, and whether any of those may be empty or padding."""

    def admit(self, span: Span, cursor: Cursor) -> Keys:
        join, offset, gaps = self.place(span, cursor)
        fields = [span.order, span.positions, span.mask, span.documents, span.marks]
        rows = torch.stack([torch.ones_like(span.order) if field is None else field.long() for field in fields], -1)
        slot_info = join(self.tensors, "slot_info", rows[:, None]).long()
        if self.ordered:
            indices = _oldest_first(slot_info[:, 0], slot_info.shape[2] if offset is None else offset)
            join = partial(_join_in_order, join, indices)
            slot_info = _take(slot_info, indices)
        order, positions, mask, documents, marks = slot_info[:, 0].unbind(-1)
        keys = Span(
            order,
            positions,
            mask.bool() if gaps else None,
            None if span.documents is None else documents,
            None if span.marks is None else marks.bool(),
        )
        return Keys(keys, offset, join, isinstance(self, RingBuffer))


class FullBuffer(Layout):
    """One slot per column, padding included."""

    def truncate(self, length: int) -> Tensor:
        """Forget the columns from `length` on, and return each row's count of real tokens, [batch, 1]."""
        slot_info = writable(self.tensors, "slot_info")
        slot_info[:, :, length:] = 0
        return slot_info[..., REAL].sum(-1)

    def place(self, span: Span, cursor: Cursor) -> tuple[Join, int | None, bool]:
        columns = cursor.column + torch.arange(span.length, device=cursor.column.device)
        return partial(_write_columns, columns, cursor.horizon), cursor.filled, cursor.padded or cursor.filled is None


class RingBuffer(Layout):
    """A rolling buffer for sliding window attention: the leading (global) tokens and the latest window of real tokens.

    Each row wraps around at its own pace. Softmax does not care about the order of its keys. For an attention that
    may, an `ordered` buffer sorts them.
    """

    def __init__(self, reach: Reach, batch: int, device: torch.device, ordered: bool = False) -> None:
        super().__init__(RingBuffer.size(reach), batch, device)
        self.leading = reach.leading
        self.window = reach.distance + 1
        self.ordered = ordered

    @staticmethod
    def size(reach: Reach) -> int:
        return reach.leading + reach.distance + 1

    def place(self, span: Span, cursor: Cursor) -> tuple[Join, int | None, bool]:
        order = span.order
        slot = torch.where(order < self.leading, order, self.leading + (order - self.leading) % self.window)
        if span.length == 1:
            # The slot's old token has just left the window, so one token, even padding, can be written first.
            return partial(_write_slot, slot, cursor.horizon), None, True
        columns = torch.arange(span.length, device=order.device).expand_as(order)
        if span.mask is not None:
            columns = columns.masked_fill(~span.mask, -1)
        latest = order.new_full((len(order), self.slots), -1).scatter_reduce(1, slot, columns, "amax")
        old = self.slots if cursor.filled is None else min(self.slots, cursor.filled)
        return partial(_attend_then_evict, latest, old), old, old > 0 or cursor.padded


def _write_columns(columns: Tensor, used: int, store: Tensors, name: str, new: Tensor) -> Tensor:
    cached = writable(store, name)
    return cached.index_copy_(2, columns, new.to(cached.dtype))[:, :, :used]


def _write_slot(slot: Tensor, used: int, store: Tensors, name: str, new: Tensor) -> Tensor:
    cached = writable(store, name)
    return cached.scatter_(2, slot[:, None, :, None].expand_as(new), new.to(cached.dtype))[:, :, :used]


def _attend_then_evict(latest: Tensor, old: int, store: Tensors, name: str, new: Tensor) -> Tensor:
    """A chunk's early queries still need tokens that its late ones evict, so it sees old and new together."""
    cached = writable(store, name)
    new = new.to(cached.dtype)
    seen = torch.cat([cached[:, :, :old], new], 2)
    source = latest[:, None, :, None].expand_as(cached)
    cached.copy_(torch.where(source >= 0, new.gather(2, source.clamp(min=0)), cached))
    return seen


def _oldest_first(slot_info: Tensor, old: int) -> Tensor:
    """[batch, keys]: the first `old` keys by age, with empty slots in front, and then the rest as they are."""
    # Sorts by document, then by order within it. Empty slots and padding get 0.
    sort_key = ((slot_info[:, :old, DOCUMENT] << 32) + slot_info[:, :old, ORDER] + 1) * slot_info[:, :old, REAL]
    rest = torch.arange(old, slot_info.shape[1], device=slot_info.device).expand(len(slot_info), -1)
    return torch.cat([sort_key.argsort(dim=1, stable=True), rest], 1)


def _join_in_order(join: Join, indices: Tensor, store: Tensors, name: str, new: Tensor) -> Tensor:
    return _take(join(store, name, new), indices)


def _take(tensor: Tensor, indices: Tensor) -> Tensor:
    return tensor.gather(2, indices[:, None, :, None].expand_as(tensor))
