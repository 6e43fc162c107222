"""Bidirectional runs in a causal stack, as in a prefix LM or block diffusion: from the caller's ids to where each ends.

A run is a stretch of consecutive real tokens, within one document, that have the same positive id.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from plugformer.components.modes import known_to_host, left_to_device, on_host, readable
from plugformer.components.torch_internals import assert_on_device
from plugformer.registry.errors import InputError

DOCUMENT = 1 << 32
"""More than any document's length, so that a document and an order fit in one number."""


def checked_ids(ids: Tensor, mask: Tensor | None) -> Tensor | None:
    """The ids, with 0 at the padding. None if they are all 0 and that is cheap to see."""
    ids = ids if mask is None else ids.masked_fill(~mask, 0)
    _refuse_any(
        ids < 0, "bidirectional holds a negative id. Give 0 to plain causal tokens, and a positive id to a run."
    )
    return None if readable(ids) and not ids.any() else ids


def run_ends(ids: Tensor, order: Tensor, mask: Tensor | None) -> Tensor:
    """The `order` of the last token in each token's run. Outside a run, that is the token's own."""
    latest = order if mask is None else order - (~mask).long()  # padding has the order of the real token to come
    return latest.gather(1, _last_columns(ids, mask, order == 0)).maximum(order)


def run_stops(ids: Tensor | None, mask: Tensor | None, x: Tensor) -> tuple[int, ...] | None:
    """`Span.run_stops`, from the caller's own tensors. None if reading those would take a wait."""
    known = readable if x.is_cpu else known_to_host
    if ids is None or not all(isinstance(t, Tensor) and known(t) for t in (ids, mask) if t is not None):
        return None
    shape = x.shape[:2]
    real = None if mask is None else on_host(mask).bool().expand(shape)
    return tuple((_last_columns(on_host(ids).long().expand(shape), real).amax(0) + 1).tolist())


def last_run(
    before: Tensor, ids: Tensor, order: Tensor, mask: Tensor | None, documents: Tensor | None, may_wait: bool
) -> Tensor:
    """For a cache, [batch, 2]: the id of each row's last real token, and the place of the token that will follow it.

    `before` is the same for the last chunk that had ids. A run that goes on from there is refused.
    """
    places = order if documents is None else order + documents * DOCUMENT
    _refuse_any(
        (ids > 0) & (ids == before[:, :1]) & (places == before[:, 1:]),
        "A run of `bidirectional` continues from the last chunk, whose cached tokens could not see this one's. Give "
        "the whole run in one chunk, or start a new run with another id.",
        may_wait,
    )
    columns = torch.arange(1, ids.shape[1] + 1, device=ids.device).expand_as(ids)
    last = (columns if mask is None else columns * mask).amax(1, keepdim=True)
    after = torch.cat([before[:, None], torch.stack([ids, places + 1], -1)], 1)
    return after.gather(1, last[..., None].expand(-1, -1, 2))[:, 0]


def _last_columns(ids: Tensor, mask: Tensor | None, document_starts: Tensor | None = None) -> Tensor:
    """The last column of each token's run, counting any padding after it."""
    length = ids.shape[1]
    columns = torch.arange(length, device=ids.device)
    if mask is not None:  # padding belongs to the run before it, whatever id it was given
        ids = F.pad(ids, (1, 0)).gather(1, torch.where(mask, columns + 1, 0).cummax(1).values)
    goes_on = (ids > 0) & (ids == ids.roll(-1, 1))
    if document_starts is not None:
        goes_on = goes_on & ~document_starts.roll(-1, 1)
    return torch.where(goes_on, length - 1, columns).flip(1).cummin(1).values.flip(1)


def _refuse_any(faults: Tensor, message: str, may_wait: bool = False) -> None:
    if readable(faults) or (may_wait and left_to_device(faults)):
        if faults.any():
            raise InputError(message)
    elif left_to_device(faults) or torch.compiler.is_compiling():
        assert_on_device(~faults.any(), message)
