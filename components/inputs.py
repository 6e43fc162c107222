"""The padding mask, document ids and position ids that come with a batch, checked and turned into a `Span`."""

from dataclasses import dataclass

import torch
from torch import Tensor

from plugformer.components.modes import has_shape, left_to_device, on_host, readable, sent
from plugformer.components.packing import sequences_of
from plugformer.components.runs import checked_ids, run_ends, run_stops
from plugformer.components.torch_internals import assert_on_device
from plugformer.registry.contracts.attention import Tensors
from plugformer.registry.contracts.sight import Sequences, Span
from plugformer.registry.errors import InputError, brief

NO_LABEL = -(2**62)
"""The document id before a row's first real token."""


@dataclass(frozen=True)
class Inputs:
    """Each tensor is [batch, length] or None."""

    mask: Tensor | None = None
    documents: Tensor | None = None
    positions: Tensor | None = None
    marks: Tensor | None = None
    tokens: Tensor | None = None
    sequences: Sequences | None = None
    runs: Tensor | None = None
    """The caller's `bidirectional`."""
    run_stops: tuple[int, ...] | None = None

    def checked(self, x: Tensor, prefix: str = "") -> "Inputs":
        """These inputs on the device and in the shape of the vectors `x`, with masks as booleans."""
        mask = _as_mask(self.mask, x, f"{prefix}mask")
        if mask is not None and _hides_nothing(self.mask if isinstance(self.mask, Tensor) else mask):
            mask = None
        positions = _integers(self.positions, x, f"{prefix}positions")
        if positions is not None and mask is not None:
            positions = positions.masked_fill(~mask, 0)
        documents = _integers(self.documents, x, f"{prefix}documents")
        marks = _as_mask(self.marks, x, f"{prefix}global_mask")
        sequences = sequences_of(None if mask is None else self.mask, self.documents, x)
        runs = _integers(self.runs, x, "bidirectional")
        runs = None if runs is None else checked_ids(runs, mask)
        stops = None if runs is None else run_stops(self.runs, None if mask is None else self.mask, x)
        return Inputs(mask, documents, positions, marks, self.tokens, sequences, runs, stops)


def new_counters(batch: int, device: torch.device) -> Tensors:
    """What a cache counts for each row: the real tokens in its current document, that document's number and its id,
    and its `last_run`."""
    count, document, label = (torch.full((batch, 1), start, device=device) for start in (0, 0, NO_LABEL))
    return {"count": count, "document": document, "label": label, "run": count.new_zeros(batch, 2)}


def locate(inputs: Inputs, x: Tensor, counters: Tensors | None) -> tuple[Span, Tensors]:
    """Count real tokens and documents on from `counters`. Returns the span, and the counters that have changed."""
    mask, labels = inputs.mask, inputs.documents
    columns = torch.arange(x.shape[1], device=x.device)[None]
    order = columns if mask is None else mask.cumsum(1) - mask.long()
    documents, changed = None, {}
    if counters is not None:
        order = order + counters["count"]
    if labels is not None:
        before = counters or new_counters(len(x), x.device)
        if mask is not None:  # padding belongs to the document before it, whatever id it was given
            latest = torch.where(mask, columns + 1, 0).cummax(1).values
            labels = torch.cat([before["label"], labels], 1).gather(1, latest)
        starts = labels != torch.cat([before["label"], labels[:, :-1]], 1)
        documents = before["document"] + starts.cumsum(1)
        order = order - (order * starts).cummax(1).values
        changed = {"document": documents[:, -1:], "label": labels[:, -1:]}
    if counters is not None:
        changed["count"] = order[:, -1:] + (1 if mask is None else mask[:, -1:])
    positions = inputs.positions
    if positions is None:
        positions = order if mask is None else order * mask
    ends = None
    if inputs.runs is not None and x.shape[1] > 1:
        order = order.expand_as(inputs.runs)  # a mask has as many rows as `order`
        ends = run_ends(inputs.runs, order, mask)
    return Span(order, positions, mask, documents, inputs.marks, inputs.sequences, ends, inputs.run_stops), changed


def _shaped(given: Tensor, x: Tensor, name: str) -> Tensor:
    given = sent(given, x.device) if isinstance(given, Tensor) else _as_tensor(given, x.device, name)
    batch, length = x.shape[:2]
    if not has_shape(given, (batch, length), (1, length), (length,)):
        raise InputError(
            f"{name} has shape {list(given.shape)}, but the input is [{batch}, {length}]. "
            "With a cache, it covers the new chunk alone."
        )
    return given.expand(batch, length)


def _as_tensor(given: object, device: torch.device, name: str) -> Tensor:
    try:
        return torch.as_tensor(given, device=device)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} must be a [batch, length] tensor, not {brief(repr(given), 60)}.") from error


def _as_mask(given: Tensor | None, x: Tensor, name: str) -> Tensor | None:
    if given is None:
        return None
    given = _shaped(given, x, name)
    if given.dtype == torch.bool:
        return given
    message = f"{name} may hold only True and False, or 1 and 0. An additive mask is not accepted."
    if left_to_device(given) and not given.is_floating_point():
        assert_on_device(((given == 0) | (given == 1)).all(), message)
    elif (readable(given) or left_to_device(given)) and ((given != 0) & (given != 1)).any():
        raise InputError(message)
    return given.bool()


def _hides_nothing(mask: Tensor) -> bool:
    """Whether it is cheap to read and all true. Such a mask is dropped, since the fastest kernels take none."""
    return readable(known := on_host(mask)) and bool(known.all())


def _integers(given: Tensor | None, x: Tensor, name: str) -> Tensor | None:
    if given is None:
        return None
    given = _shaped(given, x, name)
    if given.is_floating_point():
        raise InputError(f"{name} must hold integers, not {given.dtype}.")
    return given.long()


def token_ids(inputs: Tensor) -> Tensor | None:
    """A model's input if it is ids, and None if it is pixels or the like."""
    return inputs if inputs.ndim == 2 and not inputs.is_floating_point() else None
