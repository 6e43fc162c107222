"""A loop over batches, which a run on several devices divides among its ranks."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

Batch = TypeVar("Batch")
Result = TypeVar("Result")
Mapper = Callable[[Callable[[Any], Any], list[Any]], list[Any]]

_mapper: ContextVar[Mapper | None] = ContextVar("mapper", default=None)


def map_batches(function: Callable[[Batch], Result], batches: Iterable[Batch]) -> list[Result]:
    """`[function(batch) for batch in batches]`. In a task's `metrics`, the ranks of a run divide the calls.

    Every rank gets all the results. So `function` must change nothing, and return plain values or tensors on the CPU.
    Describe each batch by plain values too, such as its examples' indices.
    """
    if (mapper := _mapper.get()) is None:
        return [function(batch) for batch in batches]
    with mapping_with(None):  # a loop within a call is that rank's alone
        return mapper(function, list(batches))


@contextmanager
def mapping_with(mapper: Mapper | None) -> Iterator[None]:
    """Have `mapper` do the work of `map_batches` for a while."""
    token = _mapper.set(mapper)
    try:
        yield
    finally:
        _mapper.reset(token)
