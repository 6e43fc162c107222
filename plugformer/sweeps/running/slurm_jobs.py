"""Running cells as Slurm jobs, through submitit. Each task of a job is one rank of its run.

Hydra's own `SlurmLauncher.launch` gives all jobs one shape, stops at the first that fails, and waits for ever for a
cancelled one where Slurm keeps no accounts. So the jobs are submitted and awaited here, and that launcher runs them.
"""

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from hydra._internal.callbacks import Callbacks
from hydra.core.singleton import Singleton
from omegaconf import DictConfig

from plugformer.composition.spec import Tree
from plugformer.registry.errors import ConfigError
from plugformer.sweeps.running.cells import Cell, reason_for
from plugformer.sweeps.running.hydra_launcher import batches, launcher_of
from plugformer.sweeps.running.progress_files import ProgressFiles
from plugformer.sweeps.running.settings import SWEEP_DIR, task_overrides
from plugformer.sweeps.running.slurm_request import SlurmRequest
from plugformer.sweeps.running.worker import Worker
from plugformer.training.launching.launcher import MOST_RESTARTS
from plugformer.training.launching.slurm_tasks import task_as_rank

ENDED = (
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "TIMEOUT",
)
"""The states that a job never leaves. One that Slurm requeues is PENDING."""
UNFIT = ("PartitionConfig", "PartitionNodeLimit", "PartitionTimeLimit")
"""Why a job waits that asks for more than its partition has. By default Slurm accepts it, and it waits for ever."""
MOST_SECONDS_BETWEEN_POLLS = 30
RENAMED = {"name": "job_name", "timeout_min": "time", "tasks_per_node": "ntasks_per_node"}
"""Submitit's names for the launcher's settings, where they differ."""


@dataclass(frozen=True)
class SlurmExecutor:
    config: DictConfig
    """From `LaunchSettings.compose`."""

    def run(self, cells: Mapping[int, Cell], worker: Worker) -> dict[int, str]:
        """No cell is returned as dead, since none is to be submitted again: a job restarts its lost ranks itself.

        Ctrl-C cancels the jobs, and so does a job that Slurm refuses.
        """
        listed = list(cells.items())
        request = SlurmRequest.of(self.config.hydra.launcher)
        with launcher_of(self.config, listed, worker) as launcher:
            state = Singleton.get_state()
            tasks = [SlurmTask(launcher, state, number, *pair) for number, pair in enumerate(listed)]
            for batch in batches(self.config, len(tasks)):
                queued: dict[str, SlurmTask] = {}
                try:
                    queued.update(_submit([tasks[number] for number in batch], request))
                    _wait(queued, request, worker.progress_files)
                except (KeyboardInterrupt, ConfigError):
                    _cancel(list(queued), request)
                    raise
        return {}


@dataclass(frozen=True)
class SlurmTask:
    """What each task of a cell's job calls. If it raises or dies, all of them are started again."""

    launcher: Any
    hydra_state: Any
    number: int
    """Hydra's number for the job."""
    index: int
    cell: Cell

    def __call__(self) -> None:
        leads = os.environ["SLURM_PROCID"] == "0"
        if not leads:
            self.launcher.hydra_context.callbacks = Callbacks()  # they are told of each job once
        overrides = task_overrides(self.cell.overrides)
        try:
            with task_as_rank(self.cell.demand.devices, self.cell.demand.nodes):
                job = self.launcher(overrides, SWEEP_DIR, self.number, "", self.hydra_state)
            _ = job.return_value  # reading it raises what the job raised
        except SystemExit:
            # A signal has stopped the run. If this task failed, Slurm would kill rank 0 before that requeues the job.
            if leads:
                raise

    def checkpoint(self) -> Any:
        """What submitit requeues when the job is preempted or out of time."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)


def submitit_parameters(settings: Tree) -> Tree:
    """`settings` are the launcher's, with a run's shape."""
    own = ("_target_", "submitit_folder", "max_num_timeout", "mem_gb")
    parameters = {RENAMED.get(key, key): value for key, value in settings.items() if key not in own}
    if settings["mem_gb"] is not None:
        parameters["mem"] = f"{settings['mem_gb']}GB"
    # Slurm ends all tasks when one fails, and the job's script starts them again on the nodes that it still holds.
    # Submitit writes its `srun` between `setup` and `teardown`. Cancelling the job ends the script too.
    parameters["srun_args"] = ["--kill-on-bad-exit=1", "--wait=0"]
    if settings["cpus_per_task"] is not None:  # some versions of srun do not take it from the job
        parameters["srun_args"].append(f"--cpus-per-task={settings['cpus_per_task']}")
    parameters["setup"] = [*(settings["setup"] or ()), "start_ranks() {"]
    parameters["teardown"] = ["}", " || ".join(["start_ranks"] * (1 + MOST_RESTARTS))]
    return {key: value for key, value in parameters.items() if value is not None}


def _submit(tasks: list[SlurmTask], request: SlurmRequest) -> Iterator[tuple[str, SlurmTask]]:
    """Queue a job array for each shape. Yields each task after its job's id, as soon as it is queued."""
    import submitit

    settings = request.launcher
    arrays: dict[tuple[tuple[str, Any], ...], list[SlurmTask]] = {}
    # The widest go first: they wait longest, and Slurm is the likeliest to refuse them.
    for task in sorted(tasks, key=lambda task: -task.cell.demand.devices * task.cell.demand.nodes):
        arrays.setdefault(tuple(request.shape(task.cell.demand).items()), []).append(task)
    for shape, array in arrays.items():
        try:
            executor = submitit.SlurmExecutor(settings["submitit_folder"], settings["max_num_timeout"])
            executor.update_parameters(**submitit_parameters(settings | dict(shape)))
            jobs = executor.submit_array(array)
        except Exception as error:
            raise ConfigError(f"The jobs could not be submitted. {reason_for(error).strip()}") from error
        yield from zip((job.job_id for job in jobs), array, strict=True)


def _wait(queued: dict[str, SlurmTask], request: SlurmRequest, progress_files: ProgressFiles) -> None:
    """Take each job out of `queued` as it ends. One that leaves its run unfinished is recorded as its failure."""
    started = time.monotonic()
    while queued:
        time.sleep(min(1 + (time.monotonic() - started) / 20, MOST_SECONDS_BETWEEN_POLLS))
        try:
            endings = _endings(list(queued), request)
        except ConfigError:  # jobs go on while Slurm's controller is busy or restarts
            continue
        os.utime(progress_files.folder)  # or NFS may list it as it was a minute ago
        finished = progress_files.finished()
        for job_id, ending in endings.items():
            task = queued.pop(job_id)
            if task.index not in finished:
                reason = f"Its Slurm job {job_id} {ending}"
                task.cell.record_failure(reason)
                progress_files.finish(task.index, reason)


def _endings(job_ids: list[str], request: SlurmRequest) -> dict[str, str]:
    """The jobs that have ended, each with what to say if its run has not. Those that cannot start are ended here."""
    flags = (f"--user={os.getuid()}", "--all", "--array", "--states=all", "--noheader", "--format=%i|%T|%P|%r")
    listed = {job_id: fields for job_id, *fields in (row.split("|", 3) for row in request.call("squeue", *flags))}
    endings, unfit = {}, []
    for job_id in job_ids:
        state, partitions, reason = listed.get(job_id, ["no longer listed", "", ""])
        if job_id not in listed or state in ENDED:
            logs = request.launcher["submitit_folder"].replace("%j", job_id)
            endings[job_id] = f"ended early ({state}). Any logs are in {logs}."
        elif state == "PENDING" and reason in UNFIT and "," not in partitions:  # another of several may suit it
            unfit.append(job_id)
            endings[job_id] = (
                f"asks for more than the partition {partitions} has ({reason}), and was cancelled. Lower devices, "
                "nodes or hydra.launcher.timeout_min, or choose another hydra.launcher.partition."
            )
    _cancel(unfit, request)
    return endings


def _cancel(job_ids: list[str], request: SlurmRequest) -> None:
    if job_ids:
        with suppress(ConfigError):  # it complains of those that have just ended
            request.call("scancel", *job_ids)
