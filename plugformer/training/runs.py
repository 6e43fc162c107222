"""A whole run, and the folder that it leaves: `checkpoint/` and `result.json`."""

import math
import time
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from statistics import fmean

import torch

from plugformer.accounting import count_parameters
from plugformer.checkpoint import save
from plugformer.composition.run import RunSpec
from plugformer.composition.spec import Tree
from plugformer.registry.errors import ConfigError
from plugformer.storage import write_json
from plugformer.training.job import Job
from plugformer.training.trainer import Trainer, evaluate

RESULT, RESULT_FORMAT = "result.json", 1
CURVE_POINTS = 100

Watcher = Callable[[int, float], None]
"""Hears the number of steps done and the recent training loss."""


def output_folder(run: RunSpec, command: str) -> Path:
    """`out`, or else a new folder under runs/. One that already holds results is refused unless `overwrite` is set."""
    if run.out is None:
        stamp = Path("runs", f"{command}-{datetime.now():%Y%m%d-%H%M%S}")
        return next(path for n in range(1, 1000) if not (path := Path(f"{stamp}-{n}") if n > 1 else stamp).exists())
    folder = Path(run.out).expanduser()
    if not run.overwrite and any((folder / name).exists() for name in (RESULT, "checkpoint", "multirun.yaml")):
        raise ConfigError(f"out={run.out} already holds results. Choose another folder, or add overwrite=true.")
    return folder


def train(job: Job, folder: Path, watch: Watcher | None = None) -> Tree:
    """Train, evaluate and save. A loss that is not finite ends the run as `diverged`, with no checkpoint."""
    folder.mkdir(parents=True, exist_ok=True)  # an unwritable folder should not cost a whole run
    trainer, steps = Trainer(job), job.run.train.steps
    started = time.perf_counter()
    curve: list[tuple[int, float]] = []
    finite, every = True, max(1, min(50, steps // CURVE_POINTS))
    for first in range(0, steps, every):
        done = min(first + every, steps)
        loss = fmean(torch.stack([trainer.step(step) for step in range(first, done)]).tolist())
        if not (finite := math.isfinite(loss)):
            break
        curve.append((done, loss))
        if watch is not None:
            watch(done, loss)
    seconds = time.perf_counter() - started
    metrics = evaluate(trainer.model, job.task, job.hardware, job.run.train.batch_size) if finite else {}
    if finite := finite and math.isfinite(metrics["val_loss"]):
        save(trainer.model, folder / "checkpoint", job.config.registry)
    result = {
        "format": RESULT_FORMAT,
        "status": "completed" if finite else "diverged",
        "parameters": count_parameters(trainer.model),
        "seconds": seconds,
        "metrics": metrics if finite else {"val_loss": None},
        "overrides": list(job.config.overrides),
        "seed": job.run.seed,
        "device": job.hardware.device.type,
        "precision": job.hardware.precision,
        "kernels": trainer.kernels,
        "run": job.run.to_data(),
        "model": job.blueprint.spec.to_data(),
        "curve": curve,
    }
    write_json(folder / RESULT, result)
    return result
