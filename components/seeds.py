"""Independent random streams from one seed, so that changing one thing leaves the others' draws alone."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive(*labels: object) -> int:
    """A seed that depends on `labels` alone."""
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


@contextmanager
def same_noise(*labels: object) -> Iterator[None]:
    """`stream` for passes that will be compared. It holds Python's and NumPy's generators too, which a part may use."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    random.seed(seed := derive(*labels))
    np.random.seed(seed % 2**32)
    try:
        with stream(*labels):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def generator_states() -> list[object]:
    """Of the generators that `same_noise` holds. Two results are equal if nothing was drawn between them."""
    return [random.getstate(), [np.asarray(x).tolist() for x in np.random.get_state()], torch.get_rng_state().tolist()]
