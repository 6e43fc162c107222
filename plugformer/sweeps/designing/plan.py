"""An ablation, checked in full before anything trains."""

import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from plugformer.analysis.costs import costs
from plugformer.analysis.flop_check import doubts_about_flops
from plugformer.blueprint import refuse_idle_init
from plugformer.composition.config import Config
from plugformer.composition.overrides import key_of, parse, root_of
from plugformer.composition.run import LENGTH_KEYS, RUN_KEYS
from plugformer.composition.spec import Choice, ModelSpec
from plugformer.composition.sweep import SweepSpec, resolve_sweep
from plugformer.composition.workspace import Workspace
from plugformer.identity.hashing import digest, tokens_digest
from plugformer.registry.errors import ConfigError, PluginWarning
from plugformer.registry.limits import MOST_JOBS
from plugformer.sweeps.designing import matching
from plugformer.sweeps.designing.grid import refuse_varying_out, sweep_axes
from plugformer.sweeps.designing.idle_patterns import idle_at
from plugformer.sweeps.designing.ladders import smallest_rungs, with_base, with_carried_rates
from plugformer.sweeps.designing.variants import Variant, refuse_swept_settings, told_apart, variants
from plugformer.sweeps.groups import Group, group_arms
from plugformer.sweeps.manifest import Arm, Run, Sweep
from plugformer.sweeps.running.launcher import Launcher, searches
from plugformer.sweeps.running.sharing import Demand
from plugformer.sweeps.running.worker import Cell, reason_for
from plugformer.training import checks
from plugformer.training.job import Job
from plugformer.training.setup.budgets import planned_flops

DEFAULT_SEEDS = 3
RUNS = "runs"


@dataclass(frozen=True)
class Plan:
    sweep: Sweep
    groups: list[Group]
    cells: list[Cell]
    """Seed by seed, so that a sweep which is cut short has whole pairs. Arms that resolve alike share theirs."""
    folder: Path
    launcher: Launcher
    overwrite: bool
    remarks: list[str]
    """What the tasks say about their data."""
    flops: dict[str, float | None]
    """What each run will spend on training, by its folder; None under `train.seconds`."""
    carries_lr: bool = False

    def pruned_by_carried_lr(self) -> "Plan":
        """With `carry_lr`, the plan without the runs that the smallest size's results so far rule out."""
        if not self.carries_lr:
            return self
        sweep = with_carried_rates(self.sweep, self.folder)
        return replace(self, sweep=sweep, cells=self.cells_of(sweep.arms), carries_lr=False)

    def cells_of(self, arms: Sequence[Arm]) -> list[Cell]:
        folders = {self.folder / run.folder for arm in arms for run in arm.runs}
        return [cell for cell in self.cells if cell.folder in folders]


class Planner:
    def __init__(self, overrides: Sequence[str], workspace: Workspace) -> None:
        self.overrides, self.workspace = list(overrides), workspace
        if searches(workspace.hydra_settings(overrides)):
            raise ConfigError("ablate lists its runs itself, so it takes no hydra/sweeper. Search with `train -m`.")
        self.axes = sweep_axes(overrides, workspace)
        refuse_swept_settings(self.axes)
        self.first = _first_config(self.axes, workspace)
        self.spec = resolve_sweep(*self.first.layers)
        self.launcher = Launcher.of(self.axes, self.first)
        self.variants = variants(self.axes, self.spec, self.first.registry)
        self.seeds = self._seeds()
        self.rates: Sequence[float | None] = self.spec.lr_grid or [None]
        self.folder = self.launcher.folder or Path(self.first.run.out or self._default_folder()).expanduser()
        self.flags = workspace.flags
        self.probed: set[ModelSpec] = set()
        self.notes: list[str] = []
        self.cells: dict[Path, tuple[int, Cell]] = {}
        self.flops: dict[str, float | None] = {}
        self._refuse_idle_keys()

    def plan(self) -> Plan:
        with _warnings_also_in(self.notes):
            return self._plan()

    def _plan(self) -> Plan:
        jobs = [self._check(variant, variant.overrides) for variant in self.variants]
        self._refuse_varying_out()
        arms = [self._arm(variant, variant.overrides, job) for variant, job in zip(self.variants, jobs, strict=True)]
        for i, smallest in enumerate(bases := smallest_rungs(arms) if self.spec.ladder else []):
            rungs = [job for job, base in zip(jobs, bases, strict=True) if base == smallest]
            if (variant := with_base(self.variants[i], jobs[i], jobs[smallest], rungs)) is not self.variants[i]:
                self.variants[i], jobs[i] = variant, self._check(variant, variant.overrides)
                arms[i] = self._arm(variant, variant.overrides, jobs[i])
        groups = group_arms(arms, self.spec.metric)
        for group in groups:
            for i, variant in zip(group.members, told_apart([self.variants[i] for i in group.members]), strict=True):
                self.variants[i], arms[i] = variant, replace(arms[i], name=variant.name)
        baselines = {i: arms[group.members[0]] for group in groups for i in group.members}
        for i, baseline in baselines.items():
            with _blamed(self.variants[i]):
                arms[i], jobs[i] = self._matched(self.variants[i], arms[i], jobs[i], baseline)
        refuse_idle_init(*(job.blueprint for job in jobs))
        for i in baselines:
            with _blamed(self.variants[i]):
                arms[i], jobs[i] = self._without_idle_init(self.variants[i], arms[i], jobs[i])
                self._probe(arms[i], jobs[i])
                arms[i] = replace(arms[i], runs=list(self._runs(self.variants[i], arms[i], jobs[i])))
        command = ["plugformer", "ablate", *self.flags, *self.overrides]
        sweep = Sweep(arms=arms, command=command, metric=self.spec.metric, notes=self.notes)
        cells = [cell for _, cell in sorted(self.cells.values(), key=lambda item: item[0])]
        remarks = list(dict.fromkeys(note for arm in arms for note in arm.notes))
        how = self.folder, self.launcher, self.first.run.overwrite
        return Plan(sweep, groups, cells, *how, remarks, self.flops, self.spec.carry_lr)

    def _seeds(self) -> list[int]:
        run = self.first.run
        if len(listed := self.axes.get("seed", ())) > 1:
            if "seeds" in self.axes:
                raise ConfigError("seed lists the seeds, and seeds counts them. Give one of the two.")
            return list(dict.fromkeys(self.workspace.configure([text]).run.seed for text in listed))
        trains = any(key_of(text) in LENGTH_KEYS for variant in self.variants for text in variant.own)
        fixed = run.pretrained is not None and not run.train.steps and not trains
        return list(range(run.seed, run.seed + (self.spec.seeds or (1 if fixed else DEFAULT_SEEDS))))

    def _default_folder(self) -> Path:
        """The same command finds the same folder, so it carries on where it stopped."""
        if "experiment" in self.axes:
            name = str(parse(self.axes["experiment"][0]).value())
        else:
            name = self.workspace.config_name or "-".join(["ablate", *self.variants[0].levels])
        return Path("runs", re.sub(r"[^\w.-]+", "-", name)[:100])

    def _refuse_idle_keys(self) -> None:
        if (size := len(self.variants) * len(self.seeds) * len(self.rates)) > MOST_JOBS:
            raise ConfigError(f"These overrides make {size:,} runs, and the limit is {MOST_JOBS:,}.")
        if self.first.typed.get("resume") is False:
            raise ConfigError("resume=false: an ablation always carries on. Use overwrite=true to run it all again.")
        for variant in self.variants:
            for text in variant.overrides if self.spec.lr_grid else ():
                if key_of(text) == "train.lr":
                    raise ConfigError(f"{text} would do nothing beside lr_grid. Leave it out, or add lr_grid=[].")

    def _refuse_varying_out(self) -> None:
        if self.first.given("out"):
            out, seeds = self.axes.get("out", []), (self.seeds[0], self.seeds[-1])
            runs = ([*variant.overrides, *out, f"seed={seed}"] for variant in self.variants for seed in seeds)
            refuse_varying_out(self.workspace, runs)

    def _configure(self, overrides: Sequence[str], seed: int | None = None) -> Config:
        return self.workspace.configure([*overrides, f"seed={self.seeds[0] if seed is None else seed}"])

    def _check(self, variant: Variant, overrides: Sequence[str]) -> Job:
        with _blamed(variant):
            config = self._configure(overrides)
            if any(root_of(text) == "experiment" for text in variant.own) and _sweeps(config):
                raise ConfigError("this experiment is a sweep of its own. Run each with its own ablate command.")
            job = Job.prepare(config)
            if self.spec.lr_grid and not job.run.train.steps:
                raise ConfigError("lr_grid would do nothing with train.steps=0. Leave it out.")
            return job

    def _arm(self, variant: Variant, overrides: Sequence[str], job: Job) -> Arm:
        return Arm(
            name=variant.name,
            overrides=variant.own,
            runs=[],
            levels=variant.levels,
            task=variant.levels.get("tasks", ""),
            size=variant.size,
            settings=job.settings,
            metrics=job.metrics,
            tokenizer=tokens_digest(job.task.tokenizer),
            identities=job.metric_identities,
            notes=_notes(job),
            costs=_costs(job),
            command=[*self.flags, *overrides],
        )

    def _matched(self, variant: Variant, arm: Arm, job: Job, baseline: Arm) -> tuple[Arm, Job]:
        """An arm that is level already is left alone, and so keeps the baseline's initial weights."""
        if self.spec.match is None:
            return arm, job
        key = matching.COSTS[self.spec.match]
        if matching.error(arm.costs[key], baseline.costs[key]) <= matching.TOLERANCE:
            return arm, job
        for text in variant.own:
            if key_of(text) in matching.WIDTH_KEYS and text not in baseline.overrides:
                raise ConfigError(f"match={self.spec.match} would undo {text}. Leave one of them out.")

        layers = [layer for stack in job.blueprint.spec.stacks for layer in stack.layers]
        if not any("hidden" in layer.feedforward.options for layer in layers):
            raise ConfigError(
                f"match={self.spec.match} sets feedforward.hidden, which feedforward={layers[0].feedforward.name} "
                "lacks. Make this arm the baseline, so that the others are matched to it, or leave match out."
            )

        def job_at(hidden: int) -> Job:
            return Job.prepare(self._configure(matching.with_width(variant.overrides, hidden)))

        try:
            hidden = matching.matching_width(lambda width: _costs(job_at(width))[key], baseline.costs[key])
        except ConfigError as error:
            raise ConfigError(f"match={self.spec.match}: {error}") from None
        overrides, job = matching.with_width(variant.overrides, hidden), job_at(hidden)
        return replace(self._arm(variant, overrides, job), matched=overrides[-1:]), job

    def _without_idle_init(self, variant: Variant, arm: Arm, job: Job) -> tuple[Arm, Job]:
        """`init` is for the arms that get new weights. In the command that repeats another, it would be refused."""
        if not job.blueprint.idle_init:
            return arm, job
        overrides = [text for text in self._overrides(arm) if text not in job.blueprint.idle_init]
        job = Job.prepare(self._configure(overrides))
        return replace(self._arm(variant, overrides, job), matched=arm.matched), job

    def _overrides(self, arm: Arm) -> list[str]:
        return arm.command[len(self.flags) :]

    def _probe(self, arm: Arm, job: Job) -> None:
        if crash := checks.probe_once(job, self.probed):
            self.notes.append(f"The causality of {arm.name} could not be probed: {reason_for(crash)}")
        if self.spec.match == "flops" and checks.uses_plugin_parts(job):
            doubts = doubts_about_flops(job.blueprint, job.run.train.length)
            self.notes += [f"Warning: match=flops may miscount {arm.name}. {doubt}" for doubt in doubts]
        if length := idle_at(job):
            self.notes.append(f"The pattern of {arm.name} hides nothing within {length:,} tokens.")

    def _runs(self, variant: Variant, arm: Arm, job: Job) -> Iterator[Run]:
        overrides = self._overrides(arm)
        task = [label for factor, label in variant.levels.items() if factor in variant.problems & variant.unnamed]
        flops = planned_flops(job.task, job.run, job.blueprint.outline())
        demand = Demand.of(job)
        for rate in self.rates:
            own = [] if rate is None else [f"train.lr={rate!r}"]
            at_rate = Job.prepare(self._configure([*overrides, *own])) if own else job
            steady = at_rate.fingerprint if self._seed_is_all([*overrides, *own], at_rate.config) else None
            for place, seed in enumerate(self.seeds):
                mark = steady or Job.prepare(self._configure([*overrides, *own], seed)).fingerprint
                name = f"{RUNS}/{digest(mark, job.hardware.device.type, job.hardware.precision)}/seed-{seed}"
                texts = [*own, f"seed={seed}"]
                label = " ".join([*task, arm.name, *texts])
                cell = Cell(label, [*overrides, *texts], self.folder / name, job.run.train.steps, mark, demand)
                self.cells.setdefault(cell.folder, (place, cell))
                self.flops[name] = flops
                yield Run(seed, name, rate)

    def _seed_is_all(self, overrides: Sequence[str], config: Config) -> bool:
        """False where `${seed}` sets other keys, as in pretrained=runs/base/${seed}."""
        other = self._configure(overrides, self.seeds[-1]).using(seed=self.seeds[0])
        return (other.preset, other.layers) == (config.preset, config.layers)


def _first_config(axes: Mapping[str, list[str]], workspace: Workspace) -> Config:
    """For the keys of the whole sweep. A run's components are left out, since an option may be for another arm's."""
    overrides = [texts[0] for texts in axes.values()]
    try:
        config = workspace.configure(overrides)
    except ConfigError:  # `${seed}` needs a seed; any other mistake is found again
        config = workspace.configure(["seed=0", *overrides])
    slots = {key for key, option in RUN_KEYS.items() if option.annotation is Choice}
    experiment, typed = ({key: value for key, value in layer.items() if key not in slots} for layer in config.layers)
    return replace(config, experiment=experiment, typed=typed)


@contextmanager
def _blamed(variant: Variant) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        where = " ".join(variant.levels.values())
        raise ConfigError(f"In the arm {where}: {reason_for(error)}" if where else reason_for(error)) from None


@contextmanager
def _warnings_also_in(notes: list[str]) -> Iterator[None]:
    """Plugins' warnings are shown as usual, and kept for the report."""
    with warnings.catch_warnings():
        show = warnings.showwarning

        def keep(message: Warning | str, category: type[Warning], *rest: Any, **named: Any) -> None:
            if issubclass(category, PluginWarning) and f"Warning: {message}" not in notes:
                notes.append(f"Warning: {message}")
            show(message, category, *rest, **named)

        warnings.showwarning = keep
        yield


def _notes(job: Job) -> list[str]:
    transfer = job.blueprint.transfer
    changed = [] if transfer is None or not transfer.changes else str(transfer).split("\n  ")
    return [*job.notes, *([f"Pretrained weights: {'; '.join(changed)}."] if changed else [])]


def _sweeps(config: Config) -> bool:
    return bool(config.hydra["sweeper"].get("params")) or resolve_sweep(*config.layers) != SweepSpec()


def _costs(job: Job) -> dict[str, int]:
    return asdict(costs(job.blueprint.outline(), job.run.train.length, job.hardware.dtype))
