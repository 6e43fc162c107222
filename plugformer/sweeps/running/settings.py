"""Hydra's part of a sweep's command line: which launcher runs it, and how many runs at once."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from omegaconf import DictConfig

from plugformer.composition.config import Config
from plugformer.composition.overrides import key_of, parse, quoted
from plugformer.composition.spec import Tree
from plugformer.composition.workspace import Workspace
from plugformer.registry.errors import ConfigError
from plugformer.sweeps.running.resources import Demand, default_workers
from plugformer.sweeps.running.slurm_request import SlurmRequest, refuse_own_shape
from plugformer.training.devices.parallel import Ranks

JOB_NAME = "plugformer"
SWEEP_DIR = "hydra.sweep.dir"
VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"
REFUSED = {
    "hydra.sweep.subdir": "plugformer names the runs' folders",
    "hydra.job.chdir": "runs stay in the current folder, where their relative paths lead",
    "hydra.run.dir": "a sweep's folder is out=DIR, or hydra.sweep.dir",
}
LOGGING_KEYS = ("hydra.job_logging", "hydra.hydra_logging", "hydra.verbose", "hydra.output_subdir")
NO_LOGGING = ("hydra/job_logging=none", "hydra/hydra_logging=none", "hydra.output_subdir=null")
"""The bundled primary config turns off Hydra's logs and its `.hydra` folder. These do the same for a user's."""


def has_sweeper_plugin(hydra: Tree) -> bool:
    """Whether Hydra's settings name a sweeper, such as Optuna's, that chooses the runs as it goes."""
    return not str(hydra.get("sweeper", {}).get("_target_", "BasicSweeper")).endswith("BasicSweeper")


def task_overrides(overrides: Iterable[str]) -> list[str]:
    """Those that are not Hydra's own. Hydra lists them as `hydra.overrides.task`."""
    return [text for text in overrides if not parse(text).is_hydra_override()]


@dataclass(frozen=True)
class LaunchSettings:
    workspace: Workspace
    overrides: list[str]
    """The whole sweep's, some with several values."""
    hydra: Tree
    """The `hydra` node of its config, with `${...}` unresolved. Empty if all of it has Hydra's defaults."""
    folder: Path | None
    """`hydra.sweep.dir`, which is Hydra's name for `out`."""
    threads: int = field(default_factory=torch.get_num_threads)
    """PyTorch's thread count before any job was checked, since checking a job applies its own `threads`."""

    @classmethod
    def of(cls, overrides: Iterable[str], workspace: Workspace, first: Config) -> "LaunchSettings":
        """`first` is the config of the sweep's first run."""
        if Ranks.of_process().parallel is not None:
            raise ConfigError("A sweep starts its own processes. Leave torchrun out, and add devices=N.")
        given = {key_of(text): text for text in overrides}
        for key, text in given.items():
            if key in REFUSED:
                raise ConfigError(f"{text} cannot be used: {REFUSED[key]}. Leave it out.")
            if parse(text).is_hydra_override() and parse(text).is_sweep_override():
                raise ConfigError(f"{key} belongs to the whole sweep, so it takes one value.")
        if SWEEP_DIR in given and "out" in given:
            raise ConfigError(f"{SWEEP_DIR} and out both name the sweep's folder. Give one of them.")
        folder = first.hydra_folder("sweep") if SWEEP_DIR in given or not first.given("out") else None
        texts = list(given.values())
        settings = cls(workspace, texts, workspace.hydra_settings(texts), None if folder is None else Path(folder))
        if settings._launcher in ("LocalLauncher", "SlurmLauncher"):
            refuse_own_shape(settings._launcher_options)
        if settings.uses_slurm and has_sweeper_plugin(settings.hydra):
            swept = [key for key, text in given.items() if parse(text).is_sweep_override()]
            if first.run.devices * first.run.nodes > 1 or "devices" in swept or "nodes" in swept:
                raise ConfigError("A sweeper plugin submits each trial as one Slurm task. Leave devices and nodes out.")
        return settings

    def refuse_unfit(self, demands: Sequence[Demand]) -> None:
        """Refuse runs to which the launcher's settings would give other GPUs than they use."""
        if self.uses_slurm:
            request = SlurmRequest.of(self.compose(Path()).hydra.launcher)
            for demand in demands:
                request.gpus_named(demand)

    def compose(self, folder: Path) -> DictConfig:
        """The config that Hydra's sweeper, launcher and callbacks get for the sweep as a whole."""
        files = self.workspace.files()
        fixed = [text for text in self.overrides if not parse(text).is_sweep_override()]
        selections = [files.as_typed(text) for text in fixed if files.selects(text)]
        if files.config_name:
            selections += NO_LOGGING
        imposed = [
            "hydra.mode=MULTIRUN",
            f"{SWEEP_DIR}={quoted(folder.resolve())}",
            "hydra.sweep.subdir=''",
            "hydra.job.chdir=false",
            f"hydra.job.name={JOB_NAME}",
        ]
        config = files.compose([*selections, *self._limits(), *imposed])
        config.hydra.overrides.task = task_overrides(self.overrides)
        return config

    @property
    def needs_hydra(self) -> bool:
        """Whether each run must be a Hydra job: for a launcher plugin, or for what Hydra does around each job."""
        sets_logging = any(key_of(text).replace("/", ".").startswith(LOGGING_KEYS) for text in self.overrides)
        interpolates = any("${" in value for value in self.environment.values())  # such as ${hydra.job.num}
        return self._launcher != "BasicLauncher" or bool(self.hydra.get("callbacks")) or sets_logging or interpolates

    @property
    def uses_slurm(self) -> bool:
        return self._launcher == "SlurmLauncher"

    @property
    def may_use_pool(self) -> bool:
        """Whether plugformer may start workers of its own. `hydra/launcher=basic` asks it not to."""
        return not self.needs_hydra and "hydra/launcher" not in map(key_of, self.overrides)

    @property
    def environment(self) -> dict[str, str]:
        """The environment variables that `hydra.job.env_set` gives each run."""
        return dict(self.hydra.get("job", {}).get("env_set", {}))

    @property
    def workers(self) -> int | None:
        """How many runs the launcher may put on this machine at once; None if they go to a cluster."""
        if (jobs := self._launcher_options.get("n_jobs")) is not None:
            # As in joblib, -1 means all workers, and -2 all but one.
            return max(1, jobs if jobs > 0 else default_workers() + 1 + int(jobs))
        if self._launcher == "LocalLauncher":
            return self.hydra["sweeper"].get("max_batch_size") or default_workers()
        return 1 if self._launcher == "BasicLauncher" else None

    def _limits(self) -> list[str]:
        """Left alone, joblib would start a run on every core of a GPU machine, and submitit all the runs at once."""
        if "n_jobs" in self._launcher_options:
            return [f"hydra.launcher.n_jobs={self.workers}"]
        if self._launcher != "LocalLauncher":
            return []
        if (gpus := self._launcher_options.get("gpus_per_node")) is None:
            gpus = torch.cuda.device_count()
        limits = [f"hydra.launcher.gpus_per_node={gpus}"]
        if not has_sweeper_plugin(self.hydra):
            limits.append(f"hydra.sweeper.max_batch_size={self.workers}")
        if VISIBLE_GPUS in os.environ and VISIBLE_GPUS not in self.environment:
            # Submitit sets the variable to 0, 1, ..., whichever GPUs were chosen. Hydra puts them back in each job.
            chosen = ",".join(os.environ[VISIBLE_GPUS].split(",")[:gpus])
            limits.append(f"+hydra.job.env_set.{VISIBLE_GPUS}={quoted(chosen)}")
        return limits

    @property
    def _launcher_options(self) -> Tree:
        return dict(self.hydra.get("launcher", {}))

    @property
    def _launcher(self) -> str:
        """The name of the launcher's class."""
        return str(self._launcher_options.get("_target_", "BasicLauncher")).rpartition(".")[2]
