"""plugformer under `torch.compile`, against itself with `compile=false`."""

import json
import os
from functools import partial
from pathlib import Path

import torch
from contest import OURS, Contest, Entry, Setting

from plugformer.composition.config import configure
from plugformer.training.job import Job
from plugformer.training.trainer import Trainer
from workloads.step import same_losses, steps_entry
from workloads.sweep import command_entry

EAGER = "compile=false"
STEPS, TOKENS = 20, 16 * 64
TARGETS = {(64, 2): 1.5, (128, 4): 1.25}
"""By width and depth."""
LADDER = (
    "optimizer=adamw,muon data=text depth=2 ladder.dim=[32,48,64,96] ladder.heads=[2,3,4,6] parametrization=mup "
    "train.tokens_per_parameter=20 lr_grid=[2.5e-3,5e-3,1e-2,2e-2,4e-2] carry_lr=true"
)
"""That of docs/scaling.md."""


def step(setting: Setting) -> list[Contest]:
    """The trainer's whole step with the default model, on one thread, as a sweep's runs have it."""
    contests = []
    for (dim, depth), target in TARGETS.items():
        sizes = f"dim={dim}", f"depth={depth}"
        rivals = {OURS: partial(_trainer, *sizes, "compile=true"), EAGER: partial(_trainer, *sizes, EAGER)}
        title, work = f"Compiled step, width {dim}, one thread", (STEPS * TOKENS, "tokens")
        contests.append(Contest(title, rivals, partial(same_losses, 1e-4), {EAGER: target}, work))
    return contests


def _trainer(*overrides: str) -> Entry:
    torch.set_num_threads(1)
    return steps_entry(STEPS, Trainer(Job.prepare(configure(["device=cpu", *overrides]))).step)


def ladder(setting: Setting) -> list[Contest]:
    """The whole command with default settings, from an empty compiler's cache."""
    overrides = [*LADDER.split(), f"data.path='{(setting.data / 'novels').resolve(strict=True)}'"]
    rivals = {
        OURS: partial(_ablate, overrides, setting.scratch / "auto"),
        EAGER: partial(_ablate, [*overrides, EAGER], setting.scratch / "eager"),
    }
    return [Contest("Ladder", rivals, _same_means, {EAGER: 4 / 3}, most_rounds=1, commands=True)]


def _ablate(overrides: list[str], out: Path) -> Entry:
    def means():
        return [arm["mean"] for arm in json.loads((out / "ladder/report.json").read_text("utf-8"))["arms"]]

    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(out / "inductor")
    return command_entry(["-m", "plugformer", "ablate", *overrides, f"out='{out / 'ladder'}'"], out, means)


def _same_means(answers: dict[str, list[float]]) -> str:
    """Thousands of steps amplify rounding, up to the spread between seeds, which is about 2% there."""
    apart = max(abs(ours / eager - 1) for ours, eager in zip(answers[OURS], answers[EAGER], strict=True))
    assert apart <= 0.02, f"the arms' mean losses differ: {answers}"
    return f"the mean losses of all {len(answers[OURS])} arms agree to {apart:.0e} of their size."
