"""Hydra's part of a sweep's command line: which launcher runs it, and how many runs at once."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from plugformer.composition.config import Config
from plugformer.composition.overrides import key_of, parse, quoted
from plugformer.composition.spec import Tree
from plugformer.registry.errors import ConfigError
from plugformer.sweeps.running.sharing import natural_workers
from plugformer.training.devices.parallel import Ranks

DIRECTORY = "hydra.sweep.dir"
VISIBLE = "CUDA_VISIBLE_DEVICES"
REFUSED = {
    "hydra.sweep.subdir": "plugformer names the runs' folders",
    "hydra.job.chdir": "runs stay in the current folder, where their relative paths lead",
    "hydra.run.dir": "a sweep's folder is out=DIR, or hydra.sweep.dir",
}


def searches(settings: Tree) -> bool:
    """Whether Hydra's settings name a sweeper plugin, which chooses the runs as it goes."""
    return not str(settings.get("sweeper", {}).get("_target_", "BasicSweeper")).endswith("BasicSweeper")


@dataclass(frozen=True)
class Launcher:
    overrides: list[str]
    settings: Tree
    folder: Path | None
    """`hydra.sweep.dir`, which is Hydra's name for `out`."""
    experiment: str | None = None
    """The override that selects it, if it may have a say in how the jobs are launched."""
    threads: int = field(default_factory=torch.get_num_threads)
    """PyTorch's, from before any arm was checked, since that applies the arm's own `threads`."""

    @classmethod
    def of(cls, axes: Mapping[str, list[str]], config: Config) -> "Launcher":
        if Ranks.find(config.run).parallel is not None:
            raise ConfigError("A sweep starts its own processes. Leave torchrun out, and add hydra/launcher=joblib.")
        own = {key: texts for key, texts in axes.items() if parse(texts[0]).is_hydra_override()}
        for key, texts in own.items():
            if key in REFUSED:
                raise ConfigError(f"{texts[0]} cannot be used: {REFUSED[key]}. Leave it out.")
            if len(texts) > 1:
                raise ConfigError(f"{key} belongs to the whole sweep, so it takes one value.")
        if DIRECTORY in own and "out" in axes:
            raise ConfigError(f"{DIRECTORY} and out both name the sweep's folder. Give one of them.")
        named = config.hydra_folder("sweep") if DIRECTORY in own or not config.given("out") else None
        folder = None if named is None else Path(named)
        typed = [texts[0] for key, texts in own.items() if key != DIRECTORY]
        launcher, experiment = cls(typed, config.hydra, folder), axes.get("experiment", [])
        if len(experiment) == 1 and (not launcher.runs_in_process or config.hydra["job"]["env_set"]):
            return replace(launcher, experiment=experiment[0])
        return launcher

    @property
    def workers(self) -> int | None:
        """How many runs may share this machine at once; None if they go to a cluster."""
        if (jobs := self._options.get("n_jobs")) is not None:
            return max(1, jobs if jobs > 0 else natural_workers() + 1 + int(jobs))
        if self._target == "LocalLauncher":
            return self.settings["sweeper"].get("max_batch_size") or natural_workers()
        return 1 if self._target == "BasicLauncher" else None

    @property
    def limits(self) -> list[str]:
        """Left alone, joblib would start a run on every core of a GPU machine, and submitit all of them at once."""
        if "n_jobs" in self._options:
            return [f"hydra.launcher.n_jobs={self.workers}"]
        if self._target != "LocalLauncher":
            return []
        gpus = torch.cuda.device_count() if (given := self._options.get("gpus_per_node")) is None else given
        limits = [f"hydra.sweeper.max_batch_size={self.workers}", f"hydra.launcher.gpus_per_node={gpus}"]
        if VISIBLE in os.environ and VISIBLE not in self.settings["job"]["env_set"]:
            # Submitit sets the variable to 0, 1, ..., whichever GPUs were chosen. Hydra puts them back in each job.
            chosen = ",".join(os.environ[VISIBLE].split(",")[:gpus])
            limits.append(f"+hydra.job.env_set.{VISIBLE}={quoted(chosen)}")
        return limits

    @property
    def runs_in_process(self) -> bool:
        """Whether one Hydra job may do all the runs, which saves half a second each. Hydra's callbacks would notice."""
        return self._target == "BasicLauncher" and not self.settings.get("callbacks")

    @property
    def default(self) -> bool:
        """Whether nobody chose a launcher, so that plugformer may start workers of its own."""
        return self.runs_in_process and "hydra/launcher" not in map(key_of, self.overrides)

    @property
    def _options(self) -> Tree:
        return dict(self.settings.get("launcher", {}))

    @property
    def _target(self) -> str:
        return str(self._options.get("_target_", "BasicLauncher")).rpartition(".")[2]
