"""What only a real card can show of a training step's CUDA graphs. It exits 1 on a missed target.

`losses` compares replayed runs with eager ones. `demo` times the demo against one eager run at a time.
"""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from measuring import machine

from plugformer.composition.config import configure
from plugformer.training.graphs.step_graphs import GRAPHED_STEP
from plugformer.training.job import Job
from plugformer.training.kernel_check import PASSED
from plugformer.training.trainer import Trainer
from plugformer.verify import tolerances

RUNS = {
    "the demo": "experiment=demo",
    "float32": "precision=float32",
    "dropout and accumulation": "dropout=0.1 attention.dropout=0.1 train.accumulate=2",
    "float16 with Muon": "precision=float16 optimizer=muon",
}
STEPS, SMALL = 20, "dim=16 depth=1 heads=2 train.steps=5 train.batch_size=4"
TARGET_SPEED_UP = 5


def losses(small: bool) -> bool:
    """Two eager runs drift apart too, since some kernels add in no fixed order. So these runs are short."""
    print("| Run | Replayed steps | Largest difference of a loss | Allowed | Graphs |\n|---|---:|---:|---:|---|")
    passed = True
    for name, keys in RUNS.items():
        overrides = f"device=cuda {keys} {SMALL if small else f'train.steps={STEPS}'}".split()
        (_, expected), (trainer, found) = (_run([*overrides, f"compile={mode}"]) for mode in ("false", "auto"))
        apart, outcome = float((found / expected - 1).abs().max()), trainer.fast_paths.get(GRAPHED_STEP, "not recorded")
        allowed = tolerances.FIRST_BATCH[trainer.job.hardware.precision] / tolerances.SUM_STRICTNESS
        print(f"| {name} | {trainer.graphs.replays} | {apart:.1e} | {allowed:.0e} | {outcome} |", flush=True)
        # Under float16, the first steps may all overflow, and nothing is recorded until one does not.
        passed &= apart <= allowed and (outcome == PASSED or (small and outcome == "not recorded"))
    return passed


def _run(overrides: Sequence[str]) -> tuple[Trainer, torch.Tensor]:
    job = Job.prepare(configure(overrides))
    with job.hardware.in_force():
        trainer = Trainer(job)
        found = torch.stack([trainer.step(step) for step in range(job.run.train.steps)])
    trainer.close()
    return trainer, found


def demo(small: bool) -> bool:
    print("| The demo | Runs at once | Replayed runs | Training, s | Whole command, s |\n|---|---:|---:|---:|---:|")
    sizes = [*SMALL.split(), "seeds=1", "eval.lengths=[256]"] if small else []
    eager = _timed("one eager run at a time", "compile=false", "hydra/launcher=basic", *sizes)
    speed_up = eager / _timed("by default", *sizes)
    met = small or speed_up >= TARGET_SPEED_UP
    print(f"\nTraining is {speed_up:.1f} times as fast. The target is {TARGET_SPEED_UP}{'' if met else ': MISSED'}.")
    return met


def _timed(title: str, *keys: str) -> float:
    """Prints a row, and returns the seconds for which at least one run was training."""
    with TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "plugformer", "ablate", "experiment=demo", "device=cuda", *keys]
        started = time.perf_counter()
        subprocess.run([*command, f"out={folder}/demo"], stdout=sys.stderr, check=True)
        whole = time.perf_counter() - started
        results = [(json.loads(path.read_text()), path.stat().st_mtime) for path in Path(folder).rglob("result.json")]
    # A run's training ends where its last validation begins, which is just before it writes its result.
    ends = [(written - result["eval_seconds"], result["seconds"]) for result, written in results]
    training = reached = 0.0
    for start, end in sorted((end - seconds, end) for end, seconds in ends):
        training += max(0, end - max(start, reached))
        reached = max(reached, end)
    at_once = max(result["runs_at_once"] for result, _ in results)
    replayed = sum(result["fast_paths"].get(GRAPHED_STEP) == PASSED for result, _ in results)
    print(f"| {title} | {at_once} | {replayed} of {len(results)} | {training:.1f} | {whole:.1f} |", flush=True)
    return training


def main(arguments: Sequence[str] | None = None) -> int:
    parts = {part.__name__: part for part in (losses, demo)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--small", action="store_true", help="a tiny model and a few steps, to see that this works")
    args = parser.parse_args(arguments)
    print(f"{machine(torch.device('cuda'))}\n")
    return int(not parts[args.part](args.small))


if __name__ == "__main__":
    raise SystemExit(main())
