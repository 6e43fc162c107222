"""Peak memory of each FSDP rank against one process's, for a model of 300M parameters on a CPU. Linux only.

    python benchmarks/shard_memory.py [OVERRIDE ...]

A figure is the most that a process ever had resident (`VmHWM`), less that of one which only imports the trainer. So it
covers the checks, building or loading, the steps, validation and saving. It needs 12 GB of memory and 15 GB of disk.
"""

import multiprocessing
import os
import re
import signal
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import plugformer
import plugformer.workflows.training

MODEL = ["dim=1024", "depth=24", "heads=16"]
RUN = ["task=copy", "task.examples=4", "train.length=16", "train.batch_size=2", "device=cpu", "threads=1"]
WAYS = {"one": [], "two": ["devices=2", "parallel=fsdp", "train.save_every=2"]}
"""One process would copy its state in order to save it between steps, which would flatter the ratio."""
STOPPED_AT, TARGET = 3, 0.65
RESUMABLE = [*MODEL, "train.steps=5", "resume=true", "out=new"]
STAGES = {
    "New weights, stopped and saved after three steps": RESUMABLE,
    "Resumed, to the final checkpoint": RESUMABLE,
    "`pretrained=`, to the final checkpoint": ["pretrained=new", "train.steps=2", "out=tuned"],
}


def note_peak(name: str) -> None:
    peak = re.findall(r"VmHWM:\s+(\d+) kB", Path("/proc/self/status").read_text())[0]
    Path(f"{name}.peak").write_text(str(1024 * int(peak)))


class Peaks(plugformer.Callback):
    """Notes each rank's peak as its run ends. It also interrupts the first stage, so that the second can resume."""

    def on_step(self, run, figures):
        if run.step == STOPPED_AT:
            os.kill(os.getpid(), signal.SIGTERM)

    def close(self):
        note_peak(f"rank-{os.environ.get('RANK', 0)}")


def train(folder: Path, overrides: list[str]) -> None:
    os.chdir(folder)
    note_peak("imports")
    plugformer.register("callback", "peaks", Peaks)
    with suppress(SystemExit):
        plugformer.train(*RUN, *overrides, "callbacks.peaks=true", quiet=True)
    note_peak("command")


def peaks(folder: Path, overrides: list[str]) -> dict[str, float]:
    """In GB above the imports, by process."""
    folder.mkdir(exist_ok=True)
    process = multiprocessing.get_context("spawn").Process(target=train, args=(folder, overrides))
    process.start()
    process.join()
    if process.exitcode:
        sys.exit(f"The run with {' '.join(overrides)} failed.")
    found = {path.stem: int(path.read_text()) for path in folder.glob("*.peak")}
    return {name: (peak - found["imports"]) / 1e9 for name, peak in found.items()}


if __name__ == "__main__":
    print("| Run | One process | Rank 0 | Rank 1 | Their launcher | Ratio |\n|---" + "|---:" * 5 + "|")
    ratios = []
    with tempfile.TemporaryDirectory() as top, ThreadPoolExecutor() as threads:
        for stage, keys in STAGES.items():
            runs = [threads.submit(peaks, Path(top, way), [*keys, *WAYS[way], *sys.argv[1:]]) for way in WAYS]
            one, two = (run.result() for run in runs)
            ratios.append(max(two["rank-0"], two["rank-1"]) / one["command"])
            sizes = one["command"], two["rank-0"], two["rank-1"], two["command"]
            print(f"| {stage} | {' | '.join(f'{size:.2f} GB' for size in sizes)} | {ratios[-1]:.2f} |", flush=True)
    print(f"The target is at most {TARGET}: {'met' if max(ratios) <= TARGET else 'missed'}.")
