"""What the machine has."""

import os
from contextlib import suppress
from pathlib import Path


def host_memory() -> int | None:
    """The machine's memory in bytes, or its container's limit; None where the system does not say."""
    limits = []
    with suppress(AttributeError, ValueError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    with suppress(OSError, ValueError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits, default=None)
