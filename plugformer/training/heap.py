"""Keeping a step's memory for the next step."""

import ctypes
import platform

TRIM_THRESHOLD, MMAP_THRESHOLD = -1, -3
"""The numbers of two settings of glibc's `mallopt`."""


def keep_freed_memory() -> None:
    """glibc hands each step's activations back to the system, and the next step faults every page of them in again.

    From here on, this process keeps up to 1 GiB of freed blocks of up to 32 MiB each.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(TRIM_THRESHOLD, 1 << 30)
