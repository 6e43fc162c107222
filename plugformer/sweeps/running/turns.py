"""Sweeps on one folder take turns, so that none replaces the design or the report of one that is still running."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

SWEEP_LOCK = ".sweep"


@contextmanager
def sweep_lock(folder: Path, say: Callable[[str], None]) -> Iterator[None]:
    """Waits for any other sweep in the folder. What is checked of the folder must be checked while this is held."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / SWEEP_LOCK)
    try:
        held = lock.acquire(blocking=False)
    except Timeout:
        say(f"Another sweep is running in {folder}. Waiting for it to end; Ctrl-C gives up.")
        held = lock.acquire()
    with held:
        yield
