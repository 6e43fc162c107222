"""The coordinate check: whether, in training, each output keeps its size as the model widens (Yang et al. 2022)."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, linear_regression
from typing import Any

import torch
from torch import Tensor, nn

from plugformer.blueprint import plan_model
from plugformer.components.architectures import Model
from plugformer.components.model.evaluation_mode import evaluating
from plugformer.components.seeds import stream
from plugformer.composition.config import Config
from plugformer.composition.overrides import key_of
from plugformer.registry.errors import ConfigError
from plugformer.training.job import Job
from plugformer.training.trainer import Trainer
from plugformer.verify.observing import forward_hooks

WIDTHS, HEAD_WIDTH, STEPS, SEEDS = (64, 128, 256, 512), 16, 10, 4
MAX_POWER = 0.33
"""An output fails if it grows faster than width^MAX_POWER. A wrongly scaled layer grows as width^0.5 or faster, and a
correct one may still grow as width^0.25 at these widths, as the shared values of `mqa` do."""
RUN = ("depth=2", "train.batch_size=8", "train.warmup=0", "schedule=constant", "train.lr=5e-3")
MOST_NAMED = 7
"""Lines in the legend. The palette's eighth colour is grey, which is kept for the unnamed lines."""

Configure = Callable[[Sequence[str]], Config]


@dataclass(frozen=True)
class Coordinates:
    overrides: Sequence[str]
    sizes: dict[str, list[float]]
    """Each module's mean absolute output over the steps, at each of WIDTHS, in the order that the modules finish."""

    @property
    def powers(self) -> dict[str, float]:
        """For each module, the p for which its output grows as width^p. It is infinite where training has diverged."""
        return {path: _power(sizes) for path, sizes in self.sizes.items()}

    @property
    def growing(self) -> list[str]:
        return [path for path, power in self.powers.items() if power > MAX_POWER]

    def __str__(self) -> str:
        widths, powers = f"from width {WIDTHS[0]} to {WIDTHS[-1]}", self.powers
        if not (growing := self.growing):
            return f"all {len(powers)} outputs stay level {widths} (at most width^{max(powers.values()):.2f})"
        first, sizes = growing[0], self.sizes[growing[0]]
        more = f", and {len(growing) - 1} later outputs grow too" if len(growing) > 1 else ""
        return f"{first} grows as width^{powers[first]:.2f}: {sizes[0]:.3g} to {sizes[-1]:.3g} {widths}{more}"


def measure_coordinates(overrides: Sequence[str], configure: Configure) -> Coordinates:
    """Train the composition briefly at each width. Heads are added, unless `overrides` fixes their number."""
    if own := [text for text in overrides if key_of(text) in ("dim", "pretrained", "train.steps")]:
        raise ConfigError(f"{own[0]} would do nothing: the coordinate check makes its own runs. Leave it out.")
    config = configure(overrides)
    defaults = list(RUN)
    if "length" in config.registry["task"].find(config.run.task.name).needs:
        defaults.append("train.length=24")
    given = [*defaults, *_base(overrides, configure), *overrides, f"train.steps={STEPS}"]
    runs: list[list[dict[str, float]]] = []
    for seed in range(config.run.seed, config.run.seed + SEEDS):
        runs.append([_sizes([*_sized(dim), *given, f"seed={seed}"], configure) for dim in WIDTHS])
        paths = [path for path in runs[0][0] if all(sizes.get(path, 0) != 0 for run in runs for sizes in run)]
        means = {path: [fmean(run[i][path] for run in runs) for i in range(len(WIDTHS))] for path in paths}
        found = Coordinates(overrides, means)
        if len(runs) == 1 and not MAX_POWER / 1.5 < max(found.powers.values()) < 1.5 * MAX_POWER:
            break  # so far from the threshold that more seeds would not change the verdict
    return found


def draw_coordinates(found: Coordinates, path: Path) -> None:
    """A line for each module, over its size at the narrowest width. The first that grow are named."""
    # Imported here, since matplotlib is slow to import.
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.ticker import NullLocator

    from plugformer.analysis.drawings import write_picture

    figure = Figure((6.4, 4), dpi=130, layout="constrained")
    axes, named, powers = figure.subplots(), found.growing[:MOST_NAMED], found.powers
    colours = dict(zip(named, matplotlib.color_sequences["tab10"], strict=False))
    for module, sizes in found.sizes.items():
        (line,) = axes.plot(WIDTHS, [size / sizes[0] for size in sizes], ".-", color="#bbbbbb")
        if module in named:
            line.set(color=colours[module], label=f"{module}: width^{powers[module]:.2f}", zorder=3)
    axes.set_xscale("log", base=2)
    axes.set_yscale("log", base=2)
    low, high = axes.get_ylim()
    axes.set(xlabel="width", ylabel=f"mean |output| in {STEPS} steps, over that at width {WIDTHS[0]}")
    axes.set_ylim(min(low, 0.5), max(high, 4))
    axes.set_xticks(WIDTHS, list(map(str, WIDTHS)))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_formatter("{x:g}")
    axes.set_title(" ".join(found.overrides), parse_math=False, wrap=True, fontsize=10)
    if named:
        axes.legend(fontsize=7, title="The first that grow", title_fontsize=7)
    write_picture(figure, path)


def _base(overrides: Sequence[str], configure: Configure) -> list[str]:
    """The narrowest model is the base."""
    spec = plan_model(configure([*_sized(WIDTHS[0]), *overrides]), None).spec
    base = {"base_dim": spec.dim, "base_heads": spec.stacks[-1].own.heads}
    return [f"parametrization.{key}={value}" for key, value in base.items() if key in spec.parametrization.options]


def _sized(dim: int) -> list[str]:
    return [f"dim={dim}", f"heads={dim // HEAD_WIDTH}"]


def _sizes(overrides: Sequence[str], configure: Configure) -> dict[str, float]:
    measured: dict[str, list[float]] = defaultdict(list)

    def measure(path: str, inputs: tuple[Any, ...], output: Tensor) -> None:
        measured[path].append(float(output.float().abs().mean()))

    job = Job.prepare(configure(overrides))
    trainer, batch = Trainer(job), job.hardware.move(job.task.batch(job.run.seed, STEPS, job.run.train.batch_size))
    trainer.checks_each_step = False  # a model that diverges should fail the check, and not end it
    for step in range(STEPS):
        with stream("coordinates"), torch.enable_grad():
            trainer.step(step)
        with evaluating(trainer.model), job.hardware.autocast(), forward_hooks(_watched(trainer.model), measure):
            job.task.loss(trainer.model, batch)
    return {path: fmean(sizes) for path, sizes in measured.items()}


def _watched(model: Model) -> dict[str, nn.Module]:
    """Each module that has weights in it and is called as a whole."""
    modules = ((path, m) for path, m in model.named_modules() if path and next(m.parameters(), None) is not None)
    return {path: module for path, module in modules if type(module).forward is not nn.Module.forward}


def _power(sizes: Sequence[float]) -> float:
    if not all(map(math.isfinite, sizes)):
        return math.inf
    return linear_regression([math.log(width) for width in WIDTHS], [math.log(size) for size in sizes]).slope
