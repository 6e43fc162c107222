"""Whole libraries side by side: each rival in a process of its own, taking turns.

Apart, no rival gains from another's allocator or waits on its threads, and each has its own peak memory.
"""

import multiprocessing
import os
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from measuring import Measured, seconds

OURS = "plugformer"


@dataclass(frozen=True)
class Setting:
    device: torch.device
    dtype: torch.dtype
    threads: int
    data: Path
    scratch: Path
    autocast: bool = False
    """Whether decoding keeps float32 weights, and reaches `dtype` by autocast."""

    @property
    def weights(self) -> torch.dtype:
        return torch.float32 if self.autocast else self.dtype

    def casting(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.dtype if self.autocast else None, enabled=self.autocast)


@dataclass(frozen=True)
class Entry:
    """A rival that is ready. `turn` is timed, and `answer` gives what the judge compares once the turns are over."""

    turn: Callable[[], object]
    answer: Callable[[], Any]
    warm_ups: int = 1


@dataclass(frozen=True)
class Contest:
    title: str
    rivals: Mapping[str, Callable[[], Entry]]
    judge: Callable[[dict[str, Any]], str]
    """Says how well the answers agree, or raises AssertionError."""
    targets: Mapping[str, float] = field(default_factory=dict)
    """How many times as fast as each peer plugformer should be."""
    amount: tuple[float, str] | None = None
    """What one turn gets done. Without it, a turn's seconds are shown."""
    flops: float = 0
    weight_bytes: float = 0
    """The least that a turn must compute and read, which gives its share of the machine's limit."""
    rounds: int | None = None
    """Set when the turns are the parts of one job."""
    most_rounds: int = 1000
    """For turns that take minutes."""
    commands: bool = False
    """Whether the turns run in further processes, whose memory is not measured."""
    lean: bool = False
    """Whether plugformer should also take no more memory than any peer."""
    of_peak: float = 0
    """The share of a GPU's rated FLOPs that plugformer should reach."""


def hold(contest: Contest, setting: Setting, rounds: int) -> tuple[dict[str, Measured], dict[str, Any]]:
    """Each rival's times and peak memory, and its answer."""
    # An import that so much as counts the GPUs would spoil CUDA for a forked process.
    context, pipes = multiprocessing.get_context("spawn" if setting.device.type == "cuda" else "forkserver"), {}
    context.set_forkserver_preload(["workloads"])
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)  # or the server of Python 3.11 would not find them

    def ask(name: str, request: str) -> Any:
        pipes[name].send(request)
        return pipes[name].recv()

    for name, enter in contest.rivals.items():
        pipes[name], far_end = context.Pipe()
        context.Process(target=_serve, args=(enter, setting, far_end)).start()
        far_end.close()
        pipes[name].recv()
    names, times = list(pipes), {name: [] for name in pipes}
    for index in range(contest.rounds or min(rounds, contest.most_rounds)):
        for name in reversed(names) if index % 2 else names:
            times[name].append(ask(name, "turn"))
    last = {name: ask(name, "answer") for name in names}
    return {name: Measured(times[name], last[name][0]) for name in names}, {name: last[name][1] for name in names}


def _serve(enter: Callable[[], Entry], setting: Setting, pipe: Connection) -> None:
    """Peak memory covers weights and work, but not imports, loading or compilation's own peak."""
    torch.set_num_threads(setting.threads)
    before, entry = _resident("VmRSS"), enter()
    for _ in range(entry.warm_ups):
        entry.turn()
    if on_cuda := setting.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    else:
        Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM
    pipe.send("ready")
    while pipe.recv() == "turn":
        pipe.send(seconds(entry.turn, setting.device))
    pipe.send((torch.cuda.max_memory_allocated() if on_cuda else _resident("VmHWM") - before, entry.answer()))


def _resident(key: str) -> int:
    return 1024 * int(re.findall(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[0])
