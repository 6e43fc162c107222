"""A multirun whose jobs a Hydra sweeper plugin, such as Optuna's, chooses by the results so far."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from plugformer.composition.overrides import first_value, key_of, parse, quoted, root_of
from plugformer.composition.run import RUN_ROOTS
from plugformer.composition.spec import Tree
from plugformer.composition.sweep import resolve_sweep
from plugformer.composition.workspace import Workspace
from plugformer.registry.errors import ConfigError, PlugformerError, suggest
from plugformer.sweeps.designing.grid import Grid, with_stored
from plugformer.sweeps.outcomes import Outcome
from plugformer.sweeps.running.launch import BARE, hydra_multirun
from plugformer.sweeps.running.launcher import DIRECTORY
from plugformer.sweeps.running.numbering import clear, numbered
from plugformer.sweeps.running.progress_files import ProgressFiles
from plugformer.sweeps.running.sharing import Resources
from plugformer.sweeps.running.worker import Cell, Worker, reason_for, record_failure
from plugformer.training import checks
from plugformer.training.job import Job
from plugformer.workflows.grid_runs import launcher_and_folder
from plugformer.workflows.session import Terminal

DIRECTIONS = {
    "direction": ("minimize", "maximize"),
    "optim.maximize": (False, True),
    "ax_config.experiment.minimize": (True, False),
}
"""Where the sweepers of Optuna, Nevergrad and Ax are told that lower is better, or higher."""


@dataclass(frozen=True)
class Trials:
    """Hydra's task function. Like the worker, it holds only plain values, so that a launcher can send it anywhere."""

    worker: Worker
    fixed: list[str]
    folder: Path
    first_number: int
    metric: str
    higher: bool
    terminal: Terminal

    def __call__(self, config: DictConfig) -> float:
        """A trial that is refused, fails or diverges gets the worst score there is."""
        hydra = HydraConfig.get()
        number, own = self.first_number + int(hydra.job.num), list(hydra.overrides.task)
        cell = Cell(" ".join([f"#{number}", *own]), [*self.fixed, *own], self.folder / str(number), 0)
        try:
            checks.refuse_leaks(Job.prepare(self.worker.workspace.configure(cell.overrides)), "trained")
        except Exception as error:
            record_failure(cell, reason_for(error), {})
        else:
            self.worker.run(number, cell)
        outcome = Outcome.read(cell.folder)
        score = outcome.metrics.get(self.metric)
        ending = f"{outcome.status}: {outcome.error}" if score is None else f"{self.metric} {score:.4f}"
        self.terminal.say(f"{cell.label}: {ending}")
        return score if score is not None else -math.inf if self.higher else math.inf


def run_search(given: Sequence[str], workspace: Workspace, terminal: Terminal) -> dict[Path, str]:
    """Returns the trials' folders, whose results hold any errors. Only one trial can be checked beforehand."""
    files, texts = workspace.files(), with_stored(given, workspace).values()
    swept = [text for text in texts if parse(text).is_sweep_override()]
    fixed = [files.as_typed(text) for text in texts if text not in swept]
    corner = [*fixed, *(first_value(text, files.names) for text in swept)]
    first = workspace.configure(corner)
    job = Job.prepare(first.for_model("train", *RUN_ROOTS, "metric"))
    launcher, folder = launcher_and_folder(Grid({key_of(text): [text] for text in corner}), first)
    metrics = job.metrics
    if (metric := resolve_sweep(*first.layers).metric or job.headline) not in metrics:
        raise ConfigError(f"metric={metric}: the runs do not report that. {suggest(metric, metrics)}")
    primary = _primary(first.hydra, swept, _direction(first.hydra["sweeper"], fixed, metric, metrics[metric]))
    if job.run.overwrite and not job.run.resume:
        clear(folder, [] if job.run.pretrained is None else [job.run.pretrained])
    earlier = numbered(folder)
    for note in filter(None, [*job.notes, job.starting_note]):
        terminal.note(note)
    terminal.say(f"Searching for the {'highest' if metrics[metric] else 'lowest'} {metric}, in {folder}")
    with ProgressFiles.within(folder) as progress_files:
        resources = Resources() if launcher.workers is None else Resources.among(launcher.workers)
        worker = Worker(workspace, progress_files, resources, {})
        own = [text for text in fixed if root_of(text) != "metric"]
        start = int(earlier[-1].name) + 1 if earlier else 0
        trials = Trials(worker, own, folder, start, metric, metrics[metric], terminal)
        limits = [text for text in launcher.limits if not text.startswith("hydra.sweeper.")]
        with files.own_hydra(groups=False):
            ConfigStore.instance().store("search", primary)
            arguments = [*swept, *limits, f"{DIRECTORY}={quoted(folder.resolve())}"]
            try:
                hydra_multirun(lambda config: trials(config), None, "search", arguments)
            except (PlugformerError, OSError):
                raise
            except Exception as error:
                raise ConfigError(f"The sweeper stopped. {reason_for(error)}") from error
    _say_best(numbered(folder), metric, metrics[metric], terminal)
    return {place: "" for place in numbered(folder) if place not in earlier}


def _direction(sweeper: Tree, typed: Sequence[str], metric: str, higher: bool) -> Tree:
    """The sweeper's settings, made to look the metric's way. Its default would look for the lowest accuracy."""
    settings = OmegaConf.create(sweeper)
    for key, values in DIRECTIONS.items():
        if (now := OmegaConf.select(settings, key)) is not None and now != values[higher]:
            if f"hydra.sweeper.{key}" in map(key_of, typed):
                better = "higher" if higher else "lower"
                raise ConfigError(f"hydra.sweeper.{key}={now}, but a {better} {metric} is better. Leave it out.")
            OmegaConf.update(settings, key, values[higher])
    return dict(OmegaConf.to_container(settings))  # type: ignore[arg-type]


def _primary(hydra: Tree, swept: Sequence[str], sweeper: Tree) -> Tree:
    """Hydra composes a config for each trial, which goes unused. It need only hold the keys that are swept."""
    config = OmegaConf.create()
    for text in swept:
        OmegaConf.update(config, key_of(text), None, force_add=True)
    own = {
        "sweeper": sweeper | ({"params": {}} if "params" in sweeper else {}),
        "launcher": hydra["launcher"],
        "callbacks": hydra["callbacks"],
        "sweep": {"subdir": ""},
        "job": {"name": "plugformer", "chdir": False, "env_set": hydra["job"]["env_set"]},
    }
    defaults = [*BARE["defaults"], {"override hydra/sweeper": None}, {"override hydra/launcher": None}]
    keys: Tree = OmegaConf.to_container(config)  # type: ignore[assignment]
    return {**keys, "defaults": defaults, "hydra": BARE["hydra"] | own}


def _say_best(places: Sequence[Path], metric: str, higher: bool, terminal: Terminal) -> None:
    outcomes = {place: Outcome.read(place) for place in places}
    if scores := {place: outcome.metrics[metric] for place, outcome in outcomes.items() if metric in outcome.metrics}:
        best = (max if higher else min)(scores, key=scores.__getitem__)
        own = [text for text in outcomes[best].result["overrides"] if root_of(text) not in ("hydra", "out")]
        terminal.say(f"The best {metric} is {scores[best]:.4f}, in {best}: {' '.join(own)}")
