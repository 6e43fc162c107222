"""How long a save holds up the steps: written at once, in the background, and there without room for a copy.

The stall is the time until the next step can start. The steps during a save compete with its thread for the processor,
so the table also has the time that a save adds to a stretch of steps. TMPDIR chooses the file system.
"""

import statistics
import time
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import torch

from plugformer.composition.config import configure
from plugformer.training.folder import saving
from plugformer.training.folder.state import History
from plugformer.training.job import Job
from plugformer.training.trainer import Trainer
from plugformer.utils.host import free_host_memory

RUN = ["dim=512", "depth=8", "train.batch_size=2", "compile=false"]
STEPS = 6
WAYS = ("no save", "at once", "in the background", "in the background, without room for a copy")


def timed(trainer: Trainer, saver: saving.Saver, way: str, step: int) -> tuple[float, float]:
    """The seconds of the stall, and of all until the steps after it and the save have ended."""
    started = time.perf_counter()
    if way != "no save":
        with patch.object(saving, "free_host_memory", (lambda: 0) if "without room" in way else free_host_memory):
            saver.start(History(step), may_copy=way != "at once")
    if way == "at once":
        saver.wait()
    stall = time.perf_counter() - started
    for offset in range(STEPS):
        trainer.step(step + offset)
        saver.poll()
    trainer.job.hardware.synchronise()
    saver.wait()
    return stall, time.perf_counter() - started


def report(device: torch.device, rounds: int) -> None:
    trainer = Trainer(Job.prepare(configure([*RUN, f"device={device.type}"])))
    seconds: dict[str, list[tuple[float, float]]] = {way: [] for way in WAYS}
    with (
        TemporaryDirectory() as scratch,
        trainer.job.hardware.in_force(),
        closing(saving.Saver(trainer, Path(scratch, "state"), Path(scratch, "checkpoint"))) as saver,
    ):
        trainer.step(0)
        for turn, way in enumerate(WAYS * rounds):
            seconds[way].append(timed(trainer, saver, way, 1 + turn * STEPS))
    medians = {way: [statistics.median(column) for column in zip(*rows, strict=True)] for way, rows in seconds.items()}
    plain, count = medians.pop("no save")[1], sum(parameter.numel() for parameter in trainer.model.parameters())
    print(f"\nSaving {count:,} parameters with AdamW's state, at {1000 * plain / STEPS:.0f} ms a step:\n")
    print(f"| Saved | Stall | Added to {STEPS} steps |\n|---|---:|---:|")
    for way, (stall, total) in medians.items():
        print(f"| {way} | {1000 * stall:.0f} ms | {1000 * (total - plain):.0f} ms |")
