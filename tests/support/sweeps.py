"""Tiny ablations, and sweep folders filled with given figures."""

import json
from pathlib import Path

from plugformer.sweeps.manifest import Arm, Run, Sweep

TEXT = "".join(
    f"the {a} sat on {b} and saw {i}.\n" for i in range(12) for a in ("cat", "dog") for b in ("mats", "logs")
)
MODEL = ("dim=16", "depth=1", "heads=2", "device=cpu")
DATA = ("data=text", "data.path=text.txt", "train.length=16")
TINY = (*MODEL, *DATA, "train.steps=4", "train.batch_size=8")
HYDRA_EXTENSIONS = Path(__file__).parent / "sweeper"
"""On the import path, it offers `hydra/sweeper=bisecting` and the callback that `RECORDING` turns on."""
RECORDING = "+hydra.callbacks.recording._target_=recording.Recording"

PLUGIN = """
import os
import signal

import torch

import plugformer


class Gain(torch.nn.Module):
    def __init__(self, dim: int, *, fault: str = "", after: int = 0):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(dim))
        self.gate = torch.nn.Parameter(torch.zeros(1))
        self.fault, self.after, self.steps = fault, after, 0

    def forward(self, x):
        self.steps += torch.is_grad_enabled()
        if self.fault == "always" or (self.fault == "raise" and self.steps and not os.path.exists("mended")):
            raise RuntimeError("the <b>gain</b> broke")
        if self.fault == "kill" and self.steps > self.after and not os.path.exists("killed"):
            if self.after:
                open("killed", "w").close()
            os.kill(os.getpid(), signal.SIGKILL)
        if self.fault == "preempt" and torch.is_grad_enabled() and "SUBMITIT_EXECUTOR" in os.environ:
            with open("calls", "a") as calls:
                print(os.getpid(), os.environ["CUDA_VISIBLE_DEVICES"], file=calls)
            if self.steps > self.after and not os.path.exists("warned"):
                open("warned", "w").close()
                os.kill(os.getpid(), signal.SIGUSR2)
        if self.fault == "diverge" and self.steps:
            return x * torch.nan
        if self.fault == "mean" or (self.fault == "training" and self.training):
            x = x - x.mean(1, keepdim=True)
        if self.fault == "gated":
            x = x + self.gate * x.roll(-1, 1).detach()
        return 1.5 * self.weight * x.tanh()


@plugformer.hookimpl
def plugformer_register(registry):
    registry.add("norm", "gain", Gain)
"""


def report(folder="out"):
    return json.loads(Path(folder, "report.json").read_text("utf-8"))


def seen_by_callback(name, folder="out"):
    return json.loads(Path(folder, f"seen-{name}.json").read_text())


def figures(folder="out"):
    """Every run's metrics, by arm."""
    return {arm["name"]: [run["metrics"] for run in arm["runs"]] for arm in report(folder)["arms"]}


def results(folder="out"):
    """Each result file, with the time at which it was written."""
    return {path: path.stat().st_mtime_ns for path in Path(folder).rglob("result.json")}


def made_up(folder, arms, metric="val_loss", higher=False):
    """`arms` gives each name its value, or else its status, under each seed."""
    listed = []
    for index, (name, values) in enumerate(arms.items()):
        runs = [Run(seed, f"runs/{index}/seed-{seed}") for seed in range(len(values))]
        for run, value in zip(runs, values, strict=True):
            result = {"status": value, "metrics": {metric: 99.0}, "error": name}
            if not isinstance(value, str):
                curve = [[step, value + 1 / step] for step in range(1, 5)]
                result = {"status": "completed", "metrics": {metric: value}, "curve": curve, "parameters": 100}
            Path(folder, run.folder).mkdir(parents=True)
            Path(folder, run.folder, "result.json").write_text(json.dumps(result))
        settings = {"task": "lm", "label": name}
        measures = {"metrics": {metric: higher}, "identities": {metric: [metric, "targets", ""]}}
        listed.append(Arm(name=name, overrides=[name], runs=runs, settings=settings, command=[name], **measures))
    Sweep(arms=listed, command=["plugformer", "ablate", *arms]).write(Path(folder))
