"""Running a sweep's cells: choosing an executor, and retrying the cells whose process died."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from hydra.core.utils import env_override
from omegaconf import DictConfig, OmegaConf
from rich.console import Console

from plugformer.composition.spec import Tree
from plugformer.sweeps.running.cells import Cell
from plugformer.sweeps.running.hydra_launcher import HydraExecutor
from plugformer.sweeps.running.pool import PoolExecutor, start_method
from plugformer.sweeps.running.progress import Monitor
from plugformer.sweeps.running.progress_files import ProgressFiles
from plugformer.sweeps.running.resources import Resources
from plugformer.sweeps.running.settings import LaunchSettings
from plugformer.sweeps.running.worker import Worker
from plugformer.training.folder.claim import MULTIRUN_CONFIG
from plugformer.utils.host import usable_cores
from plugformer.utils.storage import write_text


class Executor(Protocol):
    """Decides where cells run: `InProcessExecutor`, `PoolExecutor` or `HydraExecutor`."""

    def run(self, cells: Mapping[int, Cell], worker: Worker) -> dict[int, str]:
        """Call `worker.run(index, cell)` once for each cell, and wait for them.

        Returns the cells whose process died, each with the reason. Once one has died, the executor may return without
        starting the rest. It never retries: `run_with_retries` does.
        """


@dataclass(frozen=True)
class InProcessExecutor:
    """One cell after another, in the command's own process."""

    environment: dict[str, str]

    def run(self, cells: Mapping[int, Cell], worker: Worker) -> dict[int, str]:
        with env_override(self.environment):
            for index, cell in cells.items():
                worker.run(index, cell)
        return {}


def run_cells(
    cells: Sequence[Cell],
    settings: LaunchSettings,
    resources: Resources,
    folder: Path,
    console: Console,
    keys: Tree | None = None,
) -> list[str]:
    """Run every cell, with `keys` overriding its own. Returns each one's error, or "" if it had none."""
    hydra_config = settings.compose(folder)
    write_text(folder / MULTIRUN_CONFIG, OmegaConf.to_yaml(hydra_config))
    with ProgressFiles.within(folder) as progress_files:
        worker = Worker(settings.workspace, progress_files, resources, keys or {})
        monitor = Monitor(cells, progress_files, console)
        with monitor.watching():
            run_with_retries(_choose_executor(settings, hydra_config, resources, monitor), cells, worker)
        finished = progress_files.finished()
        return [progress_files.error(i) if i in finished else "It never ended." for i in range(len(cells))]


def run_with_retries(executor: Executor, cells: Sequence[Cell], worker: Worker) -> None:
    """A cell whose process dies gets one more try, alone and from its last save, if another run may be the cause.

    That is so where runs share a machine's memory, or where several died together. Otherwise it has failed: a
    cluster's job that was cancelled or ran out of time is not submitted again. A cell that raises is never retried.
    """
    waiting = dict(enumerate(cells))
    while waiting and (died := executor.run(waiting, worker)):
        retry = worker.resources.at_once > 1 or len(died) > 1
        for index in died:
            failed = executor.run({index: cells[index]}, worker) if retry else died
            if index in failed:
                cells[index].record_failure(failed[index])
                worker.progress_files.finish(index, failed[index])
        ended = worker.progress_files.finished() | died.keys()
        waiting = {index: cell for index, cell in waiting.items() if index not in ended}


def resources_for(cells: Sequence[Cell], settings: LaunchSettings) -> Resources:
    """How a sweep of these cells divides the machine."""
    if not settings.may_use_pool:
        return Resources() if settings.workers is None else Resources.among(min(settings.workers, len(cells)))
    # A callback from `plugformer.register` may write to the caller's own variables, which a subprocess cannot reach.
    has_callback = any(entry.kind.name == "callback" for entry in settings.workspace.registered)
    if has_callback or start_method() is None:
        return Resources()
    return Resources.filled_by([cell.demand for cell in cells], min(settings.threads, usable_cores()))


def _choose_executor(
    settings: LaunchSettings, hydra_config: DictConfig, resources: Resources, monitor: Monitor
) -> Executor:
    if settings.needs_hydra:
        return HydraExecutor(hydra_config)
    if resources.at_once > 1:
        return PoolExecutor(settings.environment, monitor.printing)
    return InProcessExecutor(settings.environment)
