"""One run of a sweep, in whichever process the launcher gives it."""

import shutil
import time
import traceback
from dataclasses import dataclass, field, replace
from pathlib import Path
from uuid import uuid4

from filelock import FileLock

from plugformer.composition.spec import Tree
from plugformer.composition.workspace import Workspace
from plugformer.registry.errors import ConfigError, PlugformerError
from plugformer.stored.formats import FORMAT
from plugformer.stored.runs import CHECKPOINT, RESULT
from plugformer.sweeps.outcomes import FAILED, Outcome
from plugformer.sweeps.running.progress_files import ProgressFiles
from plugformer.sweeps.running.sharing import Demand, Resources
from plugformer.training.folder.record import describe
from plugformer.training.job import Job
from plugformer.training.loop import train
from plugformer.utils.storage import write_json, write_text

SECONDS_BETWEEN_POSTS = 1.0
LAUNCH = ".launch"
"""The file in a run's folder that names the launch which last took the folder."""


@dataclass(frozen=True)
class Cell:
    label: str
    overrides: list[str]
    folder: Path
    steps: int
    fingerprint: str | None = None
    """In an ablation, the hash of its config, data and code as planned. It must not have changed when it starts."""
    demand: Demand = field(default_factory=Demand)

    def folder_lock(self) -> FileLock:
        """Held while it runs, so that a restarted sweep waits for any worker that outlived the last one."""
        self.folder.mkdir(parents=True, exist_ok=True)
        return FileLock(self.folder / ".turn")

    def begun_by(self, launch: str) -> bool:
        return (path := self.folder / LAUNCH).exists() and path.read_text("utf-8") == launch


def reason_for(error: BaseException) -> str:
    return str(error) if isinstance(error, PlugformerError) else f"{type(error).__name__}: {error}"


def record_failure(cell: Cell, reason: str, about: Tree) -> None:
    """A finished result is never replaced by a failure."""
    if not Outcome.read(cell.folder).settled:
        failure = {"status": FAILED, "error": reason, "metrics": {"val_loss": None}}
        write_json(cell.folder / RESULT, {"format": FORMAT, "overrides": cell.overrides, **about, **failure})


@dataclass(frozen=True)
class Worker:
    """It holds only plain values, so a launcher can send it anywhere that sees the same files."""

    workspace: Workspace
    progress_files: ProgressFiles
    resources: Resources
    keys: Tree
    """Run keys laid over every cell's own, such as `resume`."""
    launch: str = field(default_factory=lambda: uuid4().hex)
    """A requeued job gets the same arguments as before. By this it tells its own progress from an earlier run."""

    def run(self, index: int, cell: Cell) -> None:
        about: Tree = {}
        error = ""
        with cell.folder_lock():
            self.progress_files.post(index, 0.0)
            try:
                with self.resources.claimed(self.progress_files.folder):
                    requeued = {"resume": True, "overwrite": False} if cell.begun_by(self.launch) else {}
                    job = Job.prepare(self.workspace.configure(cell.overrides).using(**self.keys | requeued))
                    job = replace(job, runs_at_once=self.resources.at_once)
                    about = describe(job)
                    self._train(index, cell, job)
            except Exception as raised:
                record_failure(cell, error := reason_for(raised), about | {"traceback": traceback.format_exc()})
            self.progress_files.finish(index, error)

    def _train(self, index: int, cell: Cell, job: Job) -> None:
        if cell.fingerprint is not None and cell.fingerprint != job.fingerprint:
            raise ConfigError("Its config, data or code has changed since the sweep began. Run the command again.")
        if not Outcome.read(cell.folder).settled:
            (cell.folder / RESULT).unlink(missing_ok=True)
        posted = time.monotonic()

        def watch(done: int, loss: float) -> None:
            nonlocal posted
            if time.monotonic() - posted > SECONDS_BETWEEN_POSTS:
                self.progress_files.post(index, done / job.run.train.steps)
                posted = time.monotonic()

        train(job, cell.folder, watch, on_claim=lambda: write_text(cell.folder / LAUNCH, self.launch))
        if cell.fingerprint is not None and not cell.steps:  # each arm's would be a copy of the same weights
            shutil.rmtree(cell.folder / CHECKPOINT, ignore_errors=True)
