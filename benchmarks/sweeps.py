"""What a sweep costs besides its runs, and how long a large report takes. Exits 1 on a missed target."""

import json
import random
import resource
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from measuring import machine

from plugformer.sweeps.manifest import Run, Sweep

RUN_SECONDS, MOST_OVERHEAD, MOST_REPORT_SECONDS = 20, 0.05, 30


def timed(*arguments: str) -> tuple[float, float]:
    """The CPU seconds and the wall seconds of a whole command, imports included."""
    before, started = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]), time.perf_counter()
    subprocess.run([sys.executable, "-m", "plugformer", *arguments], check=True, stdout=subprocess.DEVNULL)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before, time.perf_counter() - started


def multiplied(source: Path, folder: Path, arms: int, seeds: int) -> Path:
    """A sweep of one real run's result, with noise on its metrics and a curve of full length."""
    model, noise = Sweep.read(source).arms[0], random.Random(0)
    result = json.loads((source / model.runs[0].folder / "result.json").read_text("utf-8"))
    listed = []
    for arm in range(arms):
        runs = [Run(seed, f"runs/{arm}/seed-{seed}") for seed in range(seeds)]
        for run in runs:
            metrics = {name: value + noise.gauss(0, 0.01) for name, value in result["metrics"].items()}
            curve = [[step, 2 + 1 / step + noise.gauss(0, 0.01)] for step in range(1, 101)]
            (folder / run.folder).mkdir(parents=True)
            (folder / run.folder / "result.json").write_text(json.dumps(result | {"metrics": metrics, "curve": curve}))
        listed.append(replace(model, name=f"arm {arm}", runs=runs, settings=model.settings | {"dim": arm}))
    Sweep(arms=listed).write(folder)
    return folder


def main() -> int:
    print(f"{machine(torch.device('cpu'))}\n\n| Work | CPU s | Wall s | Figure | Met |\n|---|---|---|---|---|")
    met = []
    with TemporaryDirectory() as scratch:
        folder = Path(scratch, "sweep")
        # With next to nothing to train or evaluate, the whole command is overhead.
        for seeds in (3, 10):
            idle = ("train.steps=1", "data.validation=0.001", f"seeds={seeds}", "overwrite=true", f"out={folder}")
            cpu, wall = timed("ablate", "experiment=demo", *idle)
            share = cpu / (cpu + 3 * seeds * RUN_SECONDS)
            met.append(share < MOST_OVERHEAD)
            figure = f"{share:.1%} at {RUN_SECONDS} s a run"
            print(f"| Overhead of {3 * seeds} runs | {cpu:.1f} | {wall:.1f} | {figure} | {met[-1]} |")
        for arms, seeds in ((10, 100), (500, 2)):
            cpu, wall = timed("report", str(multiplied(folder, Path(scratch, str(arms)), arms, seeds)))
            met.append(cpu < MOST_REPORT_SECONDS)
            print(f"| Report of {arms} arms x {seeds} seeds | {cpu:.1f} | {wall:.1f} | | {met[-1]} |")
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
