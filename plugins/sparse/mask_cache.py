"""Keeping block masks from one pass to the next."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from plugformer.registry.contracts.backend import Request

LIMIT = 32

T = TypeVar("T")
_kept: dict[tuple[object, ...], tuple[object, Any]] = {}


def cached_mask(request: Request, what: str, make: Callable[[], T]) -> T:
    """`make()`, reused within the pass, and by later passes of the same shape if columns alone decide who sees whom."""
    sight = request.sight
    if torch.compiler.is_compiling() or not sight.regular or sight.offset:
        if what not in request.scratch:
            request.scratch[what] = make()
        made: T = request.scratch[what]
        return made
    # A batch-wide span makes a batch-wide mask, and one made in inference mode cannot be used in training.
    shape = (*sight.queries.order.shape, sight.keys.length, request.device, torch.is_inference_mode_enabled())
    key = (what, id(sight.pattern), sight.causal, *shape)
    _kept[key] = _kept.pop(key) if key in _kept else (sight.pattern, make())  # held, so that its id is not reused
    value: T = _kept[key][1]
    if len(_kept) > LIMIT:
        del _kept[next(iter(_kept))]
    return value
