"""`plugformer train -m`: one training run for each combination of values."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from plugformer.blueprint import refuse_idle_init
from plugformer.composition.workspace import Location, Workspace
from plugformer.registry.errors import ConfigError
from plugformer.sweeps.designing.grid import Grid, refuse_varying_out, with_sweeper_params
from plugformer.sweeps.outcomes import Outcome
from plugformer.sweeps.running.cells import CheckedJob, Preparer, errors_prefixed, failed_result
from plugformer.sweeps.running.executor import resources_for, run_cells
from plugformer.sweeps.running.numbering import (
    assign_folders,
    clear_if_overwriting,
    multirun_folder,
    multirun_lock,
    numbered_runs,
)
from plugformer.sweeps.running.settings import LaunchSettings, has_sweeper_plugin
from plugformer.workflows.search import run_search
from plugformer.workflows.session import Terminal, isolated
from plugformer.workflows.training import Run


def multirun(
    *overrides: str,
    quiet: bool = False,
    plugins: Location | Iterable[Location] = (),
    config_dirs: Location | Iterable[Location] = (),
    config_name: str | None = None,
) -> list[Run]:
    """What `plugformer train -m` does with these overrides. Each run gets a numbered folder inside `out`."""
    workspace, terminal = Workspace.of(config_dirs, plugins, config_name), Terminal(quiet)
    with isolated():
        if has_sweeper_plugin(workspace.hydra_settings(overrides)):
            return [_ended_run(folder) for folder in run_search(overrides, workspace, terminal)]
        return _run_grid(overrides, workspace, terminal)


def _run_grid(overrides: Sequence[str], workspace: Workspace, terminal: Terminal) -> list[Run]:
    """Check every job, and then train each."""
    grid = Grid.of(overrides, workspace)
    if len(grid.axes.get("out", ())) > 1:
        raise ConfigError("out takes one value. Each job gets a numbered folder inside it.")
    jobs = [[*grid.fixed, *varying] for varying in grid.arms]
    first = workspace.configure(jobs[0])
    settings = LaunchSettings.of(with_sweeper_params(overrides, workspace), workspace, first)
    folder = multirun_folder(first.run, settings)
    refuse_varying_out(workspace, jobs)
    checked = _check_jobs(grid, assign_folders(jobs, folder), workspace, terminal)

    with multirun_lock(folder, first.run, settings, terminal.note):
        clear_if_overwriting(folder, [job.run for job in checked])
        cells = [
            job.cell(" ".join([f"#{path.name}", *varying]), [*grid.fixed, *varying], path)
            for job, varying, path in zip(checked, grid.arms, assign_folders(jobs, folder), strict=True)
        ]
        begun = len({cell.folder for cell in cells} & set(numbered_runs(folder)))
        resumed = f", {begun:,} of them begun earlier" if begun else ""
        terminal.say(f"{len(cells):,} jobs{resumed}, in {folder}")
        errors = run_cells(cells, settings, resources_for(cells, settings), folder, terminal.console())
        terminal.say(f"Results are in {folder}. Compare them with `plugformer report`.")
        return [_ended_run(cell.folder, error) for cell, error in zip(cells, errors, strict=True)]


def _check_jobs(grid: Grid, folders: Sequence[Path], workspace: Workspace, terminal: Terminal) -> list[CheckedJob]:
    preparer = Preparer(workspace)
    checked, with_init, notes = [], [], []
    for index, varying in enumerate(grid.arms):
        name = " ".join([f"the job #{index}", *varying])
        with errors_prefixed(f"In {name}: "):
            job = preparer.job([*grid.fixed, *varying], folders[index])
            checked.append(preparer.check(job, name))
        notes += [checked[-1].warning, *job.notes, job.starting_note]
        if job.blueprint.typed_init:
            with_init.append(job.blueprint)
    refuse_idle_init(*with_init)
    terminal.notes(notes)
    return checked


def _ended_run(folder: Path, error: str = "") -> Run:
    """A job that raised has failed, even if its folder still holds an earlier run's result."""
    result = failed_result(error) if error else Outcome.read(folder).result
    return Run(folder, result or failed_result("It left no result."))
