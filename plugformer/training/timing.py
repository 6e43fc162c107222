"""Timing a run that may share the machine with others of its sweep."""

import time
from collections.abc import Callable
from pathlib import Path

import torch

from plugformer.training.job import Job
from plugformer.utils.host import usable_cores

SCHEDULER_STATISTICS = Path("/proc/thread-self/schedstat")
"""Linux's count of the nanoseconds for which a thread has run, and then of those for which it has waited to run."""


def unqueued_time() -> float:
    """A clock in seconds that stands still while this thread waits for a core."""
    return time.perf_counter() - int(SCHEDULER_STATISTICS.read_text().split()[1]) / 1e9


def clock_for(job: Job) -> Callable[[], float]:
    """What times its steps. A run of one thread is not charged for the time in which another run has its core."""
    one_core = job.runs_at_once > 1 and not job.hardware.cuda and torch.get_num_threads() == 1
    return unqueued_time if one_core and SCHEDULER_STATISTICS.exists() else time.perf_counter


def crowded(job: Job) -> bool:
    """Whether its times include waiting for a GPU or for cores that another run has."""
    if job.runs_at_once == 1 or clock_for(job) is unqueued_time:
        return False
    places = torch.cuda.device_count() if job.hardware.cuda else usable_cores() // torch.get_num_threads()
    return job.runs_at_once > places
