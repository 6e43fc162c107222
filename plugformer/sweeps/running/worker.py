"""Training one cell, in whichever process its executor chose."""

import shutil
import time
import traceback
from dataclasses import dataclass, field, replace
from uuid import uuid4

from plugformer.composition.spec import Tree
from plugformer.composition.workspace import Workspace
from plugformer.registry.errors import ConfigError
from plugformer.registry.warning_notes import recording_warnings
from plugformer.stored.runs import CHECKPOINT, RESULT
from plugformer.sweeps.outcomes import Outcome
from plugformer.sweeps.running.cells import LAUNCH_FILE, Cell, reason_for
from plugformer.sweeps.running.progress_files import ProgressFiles
from plugformer.sweeps.running.resources import Resources
from plugformer.training.checks import refuse_leaks
from plugformer.training.folder.record import describe
from plugformer.training.folder.resuming import job_in_folder, job_like
from plugformer.training.job import Job
from plugformer.training.loop import train
from plugformer.utils.storage import write_text

SECONDS_BETWEEN_POSTS = 1.0


@dataclass(frozen=True)
class Worker:
    """It holds only plain values, so that it can be sent to any process or machine that sees the same files."""

    workspace: Workspace
    progress_files: ProgressFiles
    resources: Resources
    keys: Tree = field(default_factory=dict)
    """Run keys that override every cell's own, such as `resume`."""
    launch_id: str = field(default_factory=lambda: uuid4().hex)
    """A cell that is retried or requeued finds this id in its folder, and resumes even under `overwrite=true`."""

    def run(self, index: int, cell: Cell) -> None:
        """An error is recorded as the cell's result, and not raised. Ctrl-C and other signals do propagate."""
        description: Tree = {}
        reason = ""
        with cell.folder_lock():
            self.progress_files.post(index, 0.0)
            try:
                with self.resources.claimed(self.progress_files.folder):
                    with recording_warnings() as warned:
                        job = self._job(cell)
                    description = describe(job)
                    self._train(index, cell, job, warned)
            except Exception as error:
                reason = reason_for(error)
                cell.record_failure(reason, description | {"traceback": traceback.format_exc()})
            self.progress_files.finish(index, reason)

    def _job(self, cell: Cell) -> Job:
        config = self.workspace.configure(cell.overrides).using(**self.keys)
        if cell.started_by(self.launch_id):
            config = config.using(resume=True, overwrite=False)
        job = job_in_folder(config, cell.folder) if cell.like is None else job_like(config, cell.like)
        return replace(job, runs_at_once=self.resources.at_once)

    def _train(self, index: int, cell: Cell, job: Job, warned: list[str]) -> None:
        in_ablation = cell.fingerprint is not None
        if in_ablation and cell.fingerprint != job.fingerprint:
            raise ConfigError("Its config, data or code has changed since the sweep began. Run the command again.")
        if not Outcome.read(cell.folder).finished:
            (cell.folder / RESULT).unlink(missing_ok=True)
        if cell.unprobed:
            refuse_leaks(job, "trained")
        posted_at = time.monotonic()

        def post_progress(done: int, loss: float) -> None:
            nonlocal posted_at
            if time.monotonic() - posted_at > SECONDS_BETWEEN_POSTS:
                self.progress_files.post(index, done / job.run.train.steps)
                posted_at = time.monotonic()

        train(
            job,
            cell.folder,
            post_progress,
            on_claim=lambda: write_text(cell.folder / LAUNCH_FILE, self.launch_id),
            warned=warned,
        )
        if in_ablation and not cell.steps:  # without training, every arm would save a copy of the same weights
            shutil.rmtree(cell.folder / CHECKPOINT, ignore_errors=True)
