"""`plugformer train hydra/launcher=submitit_slurm`: one run as a Slurm job. It is launched as a sweep of one cell."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from plugformer.composition.overrides import key_of
from plugformer.composition.spec import Tree
from plugformer.composition.workspace import Workspace
from plugformer.registry.errors import PlugformerError
from plugformer.sweeps.outcomes import Outcome
from plugformer.sweeps.running.cells import Preparer
from plugformer.sweeps.running.executor import run_cells
from plugformer.sweeps.running.resources import Resources
from plugformer.sweeps.running.settings import LaunchSettings
from plugformer.training.compile_rule import Runs, decide
from plugformer.training.folder.claim import MULTIRUN_CONFIG
from plugformer.training.job import Job
from plugformer.workflows.session import Terminal


def submit(job: Job, overrides: Sequence[str], workspace: Workspace, folder: Path, terminal: Terminal) -> Tree:
    """Wait for the job, and return the run's result. A failure is raised, as it would be without Slurm."""
    overrides = [text for text in overrides if key_of(text) != "hydra.run.dir"]  # `job.run.out` holds it
    settings = LaunchSettings.of(overrides, workspace, job.config)
    checked = Preparer(workspace, runs_here=False).check(job, "the model")
    settings.refuse_unfit([checked.demand])
    compiling = decide([Runs(job, [folder])], one_machine=False)
    terminal.notes([checked.warning, *job.notes, job.starting_note, compiling.note])
    terminal.say(f"Submitting the run to Slurm, in {folder}")
    cell = replace(checked.cell("train", overrides, folder), auto_compiles=compiling.compiles)
    try:
        (error,) = run_cells([cell], settings, Resources(), folder, terminal.console(), {"out": job.run.out})
    finally:
        (folder / MULTIRUN_CONFIG).unlink(missing_ok=True)  # it marks the folder as a sweep's
    if error:
        raise PlugformerError(error)
    return Outcome.read(folder).result
