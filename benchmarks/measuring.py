"""Timing rivals side by side, and their peak memory."""

import platform
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile

Work = Callable[[], object]


@dataclass(frozen=True)
class Measured:
    seconds: list[float]
    """One figure for each round."""
    peak_bytes: int

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


def measure(rivals: Mapping[str, Work], device: torch.device, rounds: int) -> dict[str, Measured]:
    """Each round runs every rival in turn, so that a machine that drifts affects them alike."""
    if device.type == "cuda":
        for work in rivals.values():  # compilation and cuDNN's plans
            work()
    peaks = {name: peak_bytes(work, device) for name, work in rivals.items()}  # which is also the warm-up
    repeats = 20 if device.type == "cuda" else 1
    times = [{name: seconds(work, device, repeats) for name, work in rivals.items()} for _ in range(rounds)]
    return {name: Measured([one[name] for one in times], peaks[name]) for name in rivals}


def seconds(work: Work, device: torch.device, repeats: int = 1) -> float:
    _wait(device)
    started = time.perf_counter()
    for _ in range(repeats):
        work()
    _wait(device)
    return (time.perf_counter() - started) / repeats


def peak_bytes(work: Work, device: torch.device) -> int:
    """The most that PyTorch's allocator holds at once during `work`, beyond what it held before."""
    if device.type == "cuda":
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        work()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiled:
        work()
    events = [event for event in profiled.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def ratio(above: Measured, below: Measured) -> tuple[float, str]:
    """The median of the rounds' time ratios, and the same with its range."""
    ratios = [a / b for a, b in zip(above.seconds, below.seconds, strict=True)]
    return statistics.median(ratios), f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def machine(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}"
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    facts = {key.strip(): value for key, _, value in (line.partition(": ") for line in lines)}
    name = facts.get("model name", platform.processor())
    if "cpu family" in facts:  # a virtual machine's name may not give the generation
        name += f" (family {facts['cpu family']}, model {facts['model']})"
    return f"{name}, {torch.get_num_threads()} threads, torch {torch.__version__}"


def _wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
