"""Independent random streams from one seed, so that changing one thing leaves the others' draws alone."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch


def derive(*labels: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(labels).encode(), digest_size=7).digest())


@contextmanager
def stream(*labels: object) -> Iterator[None]:
    """Seed PyTorch's CPU generator from `labels` for a while, then put it back."""
    state = torch.get_rng_state()
    torch.default_generator.manual_seed(derive(*labels))
    try:
        yield
    finally:
        torch.set_rng_state(state)
