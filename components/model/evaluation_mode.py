"""Putting a model in evaluation mode for a while, when other threads may be doing the same."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

_lock = threading.Lock()
_users: Counter[int] = Counter()
_modes: dict[int, bool] = {}
"""By a module's id: what `training` was before the first of its present users came."""


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Without gradients. Each module gets its own mode back when the last user of it leaves."""
    modules = list(model.modules())
    with _lock:
        for module in modules:
            _modes.setdefault(id(module), module.training)
        _users.update(map(id, modules))
    try:
        with torch.no_grad():
            model.eval()
            yield
    finally:
        with _lock:
            _users.subtract(map(id, modules))
            for module in (module for module in modules if not _users[id(module)]):
                del _users[id(module)]
                module.training = _modes.pop(id(module))
