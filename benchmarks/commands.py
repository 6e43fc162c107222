"""What commands cost besides their work: starting, running a sweep, and reporting on a large one."""

import json
import random
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

from plugformer.sweeps.manifest import Run, Sweep

RUN_SECONDS, MOST_OVERHEAD, MOST_REPORT_SECONDS = 20, 0.05, 30


def timed(*arguments: str) -> float:
    """The seconds that a whole command takes, imports included."""
    started = time.perf_counter()
    subprocess.run([sys.executable, "-m", "plugformer", *arguments], check=True, capture_output=True)
    return time.perf_counter() - started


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


def overhead(folder: Path) -> tuple[str, bool]:
    """The demo's nine runs, each lengthened to about 20 s. A core's time outside steps and validation is overhead."""
    timed("train", "experiment=demo", "train.steps=100", "threads=1", f"out={folder}-trial")
    trial = json.loads(Path(f"{folder}-trial", "result.json").read_text("utf-8"))
    steps = round((RUN_SECONDS - trial["eval_seconds"]) / trial["seconds"] * 100)
    wall = timed("ablate", "experiment=demo", f"train.steps={steps}", f"out={folder}")
    runs = [json.loads(path.read_text("utf-8")) for path in folder.rglob("result.json")]
    each, at_once = fmean(run["seconds"] + run["eval_seconds"] for run in runs), runs[0]["runs_at_once"]
    outside = wall - each * len(runs) / at_once
    share = outside / (outside + RUN_SECONDS * len(runs) / at_once)
    measured = f"{outside:.1f} s beside {len(runs)} runs of {each:.0f} s, {at_once} at a time"
    return f"{measured}: {share:.1%} at {RUN_SECONDS} s a run", share < MOST_OVERHEAD


def help_time() -> tuple[str, bool]:
    slowest = max(timed("--help") for _ in range(5))
    command = [sys.executable, "-X", "importtime", "-m", "plugformer", "--help"]
    light = "torch" not in subprocess.run(command, check=True, capture_output=True, text=True).stderr
    return f"{slowest:.2f} s at most, {'without' if light else 'WITH'} torch", light and slowest < 1


def report() -> bool:
    """Prints a table, and says whether every target was met."""
    with TemporaryDirectory() as scratch:
        folder = Path(scratch, "sweep")
        rows = [("`plugformer --help`", "1 s", *help_time())]
        rows.append(("A sweep's overhead", f"{MOST_OVERHEAD:.0%}", *overhead(folder)))
        for arms, seeds in ((10, 100), (500, 2)):
            wall = timed("report", str(multiplied(folder, Path(scratch, str(arms)), arms, seeds)))
            title = f"A report of {arms} arms x {seeds} seeds"
            rows.append((title, f"{MOST_REPORT_SECONDS} s", f"{wall:.1f} s", wall < MOST_REPORT_SECONDS))
    print("\n| Command | Measured | Target |\n|---|---|---|")
    for title, target, figure, met in rows:
        print(f"| {title} | {figure} | under {target} {'met' if met else 'MISSED'} |")
    return all(met for *_, met in rows)
