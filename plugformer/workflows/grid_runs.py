"""A plain multirun: one job for each combination of values."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from plugformer.blueprint import refuse_idle_init
from plugformer.composition.config import Config
from plugformer.composition.run import RUN_ROOTS
from plugformer.composition.spec import ModelSpec
from plugformer.composition.workspace import Workspace
from plugformer.registry.errors import ConfigError, PlugformerError
from plugformer.sweeps.designing.grid import Grid, refuse_varying_out
from plugformer.sweeps.manifest import MANIFEST
from plugformer.sweeps.running.launch import launch, resources_for
from plugformer.sweeps.running.launcher import Launcher
from plugformer.sweeps.running.numbering import clear, numbered, places_for
from plugformer.sweeps.running.sharing import Demand
from plugformer.sweeps.running.worker import Cell, reason_for
from plugformer.training import checks
from plugformer.training.folder.claim import output_folder
from plugformer.training.job import Job
from plugformer.workflows.session import Terminal


def launcher_and_folder(grid: Grid, first: Config) -> tuple[Launcher, Path]:
    if len(grid.axes.get("out", ())) > 1:
        raise ConfigError("out takes one value. Each job gets a numbered folder inside it.")
    launcher = Launcher.of(grid.axes, first)
    folder = output_folder(replace(first.run, out=str(launcher.folder)) if launcher.folder else first.run, "train")
    if (folder / MANIFEST).exists():
        raise ConfigError(f"out={folder} holds the results of `plugformer ablate`. Choose another folder.")
    return launcher, folder


def run_grid(given: Sequence[str], workspace: Workspace, terminal: Terminal) -> dict[Path, str]:
    """Check every job, then train each. Returns their folders, each with the error that it raised, if any."""
    grid = Grid.of(given, workspace)
    first = workspace.configure([*grid.fixed, *grid.arms[0]])
    launcher, folder = launcher_and_folder(grid, first)
    overrides = [[*grid.fixed, *own] for own in grid.arms]
    refuse_varying_out(workspace, overrides)
    runs, demands, with_init, notes = [], [], [], []
    probed: set[ModelSpec] = set()
    for index, own in enumerate(grid.arms):
        try:
            job = Job.prepare(workspace.configure(overrides[index]).for_model("train", *RUN_ROOTS))
            if checks.uses_plugin_parts(job) and (crash := checks.probe_once(job, probed)):
                terminal.note(f"warning: causality could not be probed: {reason_for(crash)}")
        except PlugformerError as error:
            raise type(error)(f"In the job {' '.join([f'#{index}', *own])}: {error}") from None
        runs.append(job.run)
        demands.append(Demand.of(job))
        notes += [*job.notes, job.starting_note]
        if job.blueprint.typed_init:
            with_init.append(job.blueprint)
    refuse_idle_init(*with_init)
    for note in filter(None, dict.fromkeys(notes)):
        terminal.note(note)
    if first.run.overwrite and not first.run.resume:
        clear(folder, [run.pretrained for run in runs if run.pretrained is not None])
    places = places_for(overrides, folder)
    cells = [
        Cell(" ".join([f"#{place.name}", *own]), texts, place, run.train.steps, demand=demand)
        for own, texts, place, run, demand in zip(grid.arms, overrides, places, runs, demands, strict=True)
    ]
    begun = len({cell.folder for cell in cells} & {*numbered(folder)})
    terminal.say(f"{len(cells):,} jobs{f', {begun:,} of them begun earlier' if begun else ''}, in {folder}")
    errors = launch(
        cells, launcher, resources_for(cells, launcher, workspace), workspace, folder, {}, terminal.console()
    )
    terminal.say(f"Results are in {folder}. Compare them with `plugformer report`.")
    return {cell.folder: error for cell, error in zip(cells, errors, strict=True)}
