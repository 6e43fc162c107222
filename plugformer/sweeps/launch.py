"""Running many jobs through Hydra's multirun, so that its launchers apply."""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import hydra
from omegaconf import DictConfig
from rich.console import Console
from torch.cuda import device_count

from plugformer.composition.config import Config
from plugformer.composition.files import CONFIG_MODULE, HYDRA_VERSION, PRIMARY
from plugformer.composition.overrides import key_of, parse, quoted
from plugformer.composition.spec import Tree
from plugformer.registry.errors import ConfigError
from plugformer.sweeps.board import Board
from plugformer.sweeps.progress import Monitor
from plugformer.sweeps.sharing import Share, natural_workers
from plugformer.sweeps.worker import Cell, Worker, reason_for, record_failure
from plugformer.workspace import Workspace

DIRECTORY = "hydra.sweep.dir"
REFUSED = {
    "hydra.sweep.subdir": "plugformer names the runs' folders",
    "hydra.job.chdir": "runs stay in the current folder, where their relative paths lead",
    "hydra.run.dir": "a sweep's folder is out=DIR",
    "hydra/sweeper": "plugformer lists the runs itself",
}


@dataclass(frozen=True)
class Launcher:
    """Hydra's part of a command line."""

    overrides: list[str]
    settings: Tree
    folder: Path | None
    """`hydra.sweep.dir`, which is Hydra's name for `out`."""

    @classmethod
    def of(cls, axes: Mapping[str, list[str]], config: Config) -> "Launcher":
        own = {key: texts for key, texts in axes.items() if parse(texts[0]).is_hydra_override()}
        for key, texts in own.items():
            if key in REFUSED:
                raise ConfigError(f"{texts[0]} cannot be used: {REFUSED[key]}. Leave it out.")
            if len(texts) > 1:
                raise ConfigError(f"{key} belongs to the whole sweep, so it takes one value.")
        if DIRECTORY in own and "out" in axes:
            raise ConfigError(f"{DIRECTORY} and out both name the sweep's folder. Give one of them.")
        folder = Path(str(config.files.compose(own[DIRECTORY]).hydra.sweep.dir)) if DIRECTORY in own else None
        # An experiment may choose the launcher.
        kept = [texts[0] for key, texts in axes.items() if key in own or (key == "experiment" and len(texts) == 1)]
        return cls([text for text in kept if key_of(text) != DIRECTORY], config.hydra, folder)

    def workers(self, runs: int) -> int | None:
        """How many runs share this machine at once; None if they go to a cluster."""
        launcher = self.settings.get("launcher", {})
        target = launcher.get("_target_", "BasicLauncher")
        if "n_jobs" in launcher:
            return min(runs, max(1, n if (n := launcher["n_jobs"]) > 0 else natural_workers() + 1 + n))
        if target.endswith(".LocalLauncher"):
            return min(runs, self.settings["sweeper"].get("max_batch_size") or natural_workers())
        return 1 if target.endswith("BasicLauncher") else None

    def limits(self, workers: int | None) -> list[str]:
        """Left alone, joblib would start a run on every core of a GPU machine, and submitit all of them at once."""
        launcher = self.settings.get("launcher", {})
        if "n_jobs" in launcher:
            return [f"hydra.launcher.n_jobs={workers}"]
        if not launcher.get("_target_", "").endswith(".LocalLauncher"):
            return []
        gpus = [] if launcher.get("gpus_per_node") is not None else [f"hydra.launcher.gpus_per_node={device_count()}"]
        return [f"hydra.sweeper.max_batch_size={workers}", *gpus]


def launch(
    cells: Sequence[Cell], launcher: Launcher, workspace: Workspace, folder: Path, keys: Tree, console: Console
) -> bool:
    """Try every cell, with `keys` laid over its own. True if none raised an error or took its process down."""
    folder.mkdir(parents=True, exist_ok=True)
    workers = launcher.workers(len(cells))
    with TemporaryDirectory(prefix=".progress-", dir=folder.resolve(), ignore_cleanup_errors=True) as scratch:
        board = Board(Path(scratch))
        worker = Worker(workspace, board, Share() if workers is None else Share.among(workers), keys)
        with Monitor(cells, board, console).watching():
            while waiting := sorted({*range(len(cells))} - board.finished()):
                try:
                    _multirun({i: cells[i] for i in waiting}, worker, launcher, launcher.limits(workers), folder)
                except Exception as error:
                    reason = reason_for(error).strip().partition("\n")[0]
                    if not (lost := board.running()):
                        raise ConfigError(f"The launcher stopped, with runs still to start. {reason}") from None
                    for index in lost:
                        record_failure(cells[index], text := f"Its process ended early. {reason}", {})
                        board.finish(index, text)
                else:
                    break
        return len(board.finished()) == len(cells) and not any(map(board.error, range(len(cells))))


def _multirun(cells: dict[int, Cell], worker: Worker, launcher: Launcher, limits: list[str], folder: Path) -> None:
    files, order = worker.workspace.files(), list(cells)
    arguments = [
        files.search_path(),
        *map(files.selection, launcher.overrides),
        *limits,
        f"{DIRECTORY}={quoted(folder.resolve())}",
        "hydra.sweep.subdir=''",
        "hydra.job.chdir=false",
        "hydra.job.name=plugformer",
        "hydra.sweeper.params=null",
        f"+cell=range({len(order)})",
    ]

    def job(config: DictConfig) -> None:
        worker.run(order[config.cell], cells[order[config.cell]])

    # hydra.main reads sys.argv, and prints a traceback and exits unless it is told to raise.
    with (
        files.own_hydra(),
        patch.object(sys, "argv", ["plugformer", "--multirun", *arguments]),
        patch.dict(os.environ, HYDRA_FULL_ERROR="1"),
    ):
        hydra.main(f"pkg://{CONFIG_MODULE}", PRIMARY, HYDRA_VERSION)(job)()
