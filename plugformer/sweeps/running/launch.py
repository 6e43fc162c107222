"""Running many jobs through Hydra's multirun, so that its launchers apply."""

import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import hydra
from hydra.core.config_store import ConfigStore
from omegaconf import DictConfig
from rich.console import Console

from plugformer.composition.files import HYDRA_VERSION, PRIMARY
from plugformer.composition.overrides import quoted
from plugformer.composition.spec import Tree
from plugformer.composition.workspace import Workspace
from plugformer.registry.errors import ConfigError
from plugformer.sweeps.running.launcher import DIRECTORY, Launcher
from plugformer.sweeps.running.pool import Pool, start_method
from plugformer.sweeps.running.progress import Monitor
from plugformer.sweeps.running.progress_files import ProgressFiles
from plugformer.sweeps.running.sharing import Resources
from plugformer.sweeps.running.worker import Cell, Worker, reason_for, record_failure
from plugformer.utils.host import usable_cores

BARE: Tree = {
    "defaults": ["_self_", {"override hydra/job_logging": "none"}, {"override hydra/hydra_logging": "none"}],
    "hydra": {"output_subdir": None},
}
"""A primary config without the groups, which composes twice as fast. Each run composes its own."""
QUIET = ("hydra/job_logging=none", "hydra/hydra_logging=none", "hydra.output_subdir=null")
"""Our own primary configs turn Hydra's logs and files off. These do the same for a user's."""


def resources_for(cells: Sequence[Cell], launcher: Launcher, workspace: Workspace) -> Resources:
    """How a sweep of these runs divides the machine."""
    if not launcher.default:
        return Resources() if launcher.workers is None else Resources.among(min(launcher.workers, len(cells)))
    # A callback from `plugformer.register` may report to the caller's own variables, which a worker cannot reach.
    if start_method() is None or any(entry.kind.name == "callback" for entry in workspace.registered):
        return Resources()
    return Resources.filled_by([cell.demand for cell in cells], min(launcher.threads, usable_cores()))


def launch(
    cells: Sequence[Cell],
    launcher: Launcher,
    resources: Resources,
    workspace: Workspace,
    folder: Path,
    keys: Tree,
    console: Console,
) -> list[str]:
    """Try every cell, with `keys` laid over its own. Returns for each why it failed to run, or else nothing."""
    with ProgressFiles.within(folder) as progress_files:
        worker = Worker(workspace, progress_files, resources, keys)
        rounds = [(worker, list(range(len(cells))))]
        monitor = Monitor(cells, progress_files, console)
        with monitor.watching():
            while rounds:
                (its_worker, indices), finished = rounds.pop(), progress_files.finished()
                if not (waiting := {i: cells[i] for i in indices if i not in finished}):
                    continue
                try:
                    _multirun(waiting, its_worker, launcher, folder, monitor)
                except Exception as error:
                    suspects = _after_crash(waiting, progress_files, reason_for(error).strip().partition("\n")[0])
                    again = replace(worker, keys=keys | {"resume": True})
                    rounds += [(its_worker, indices), *((again, [i]) for i in suspects)]
        finished = progress_files.finished()
        return [progress_files.error(i) if i in finished else "It never ended." for i in range(len(cells))]


def _after_crash(cells: dict[int, Cell], progress_files: ProgressFiles, reason: str) -> list[int]:
    """Record the run whose process died. If several died together, return them, to be tried one at a time."""
    for index in progress_files.running().keys() & cells.keys():
        with cells[index].folder_lock():
            pass  # those that are still alive have now ended
    lost = sorted((progress_files.running().keys() & cells.keys()) - progress_files.finished())
    if not lost:
        raise ConfigError(f"The launcher stopped. {reason}")
    if len(lost) > 1:
        return lost
    record_failure(cells[lost[0]], reason := f"Its process ended early. {reason}", {})
    progress_files.finish(lost[0], reason)
    return []


def _multirun(cells: dict[int, Cell], worker: Worker, launcher: Launcher, folder: Path, monitor: Monitor) -> None:
    files = worker.workspace.files()
    jobs = [list(cells)] if launcher.runs_in_process else [[index] for index in cells]
    arguments = [
        files.search_path(),
        *map(files.selection, filter(None, [launcher.experiment, *launcher.overrides])),
        *launcher.limits,
        *(QUIET if files.config_name else ()),
        f"{DIRECTORY}={quoted(folder.resolve())}",
        "hydra.sweep.subdir=''",
        "hydra.job.chdir=false",
        "hydra.job.name=plugformer",
        "hydra.sweeper.params=null",
        f"+job=range({len(jobs)})",
    ]

    def job(config: DictConfig) -> None:
        for index in jobs[config.job]:
            worker.run(index, cells[index])

    def pooled(config: DictConfig) -> None:
        Pool(worker, monitor.printing).run(cells)

    with files.own_hydra():
        ConfigStore.instance().store("sweep", BARE)
        primary = files.config_name or ("sweep" if launcher.experiment is None else PRIMARY)
        hydra_multirun(
            pooled if launcher.default and worker.resources.at_once > 1 else job, files.primary_path, primary, arguments
        )


def hydra_multirun(job: Callable[[DictConfig], Any], path: str | None, primary: str, arguments: list[str]) -> None:
    """hydra.main reads sys.argv, and prints a traceback and exits unless it is told to raise."""
    with (
        patch.object(sys, "argv", ["plugformer", "--multirun", *arguments]),
        patch.dict(os.environ, HYDRA_FULL_ERROR="1"),
    ):
        hydra.main(path, primary, HYDRA_VERSION)(job)()
