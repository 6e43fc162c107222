"""plugformer train -m"""

import sys
from argparse import Namespace
from dataclasses import replace

from plugformer.blueprint import refuse_idle_init
from plugformer.cli.shared import console
from plugformer.composition.run import RUN_ROOTS
from plugformer.composition.spec import ModelSpec
from plugformer.registry.errors import ConfigError, PlugformerError
from plugformer.sweeps.designing.grid import Grid, refuse_varying_out
from plugformer.sweeps.manifest import MANIFEST
from plugformer.sweeps.outcomes import COMPLETED, Outcome
from plugformer.sweeps.running.launch import launch
from plugformer.sweeps.running.launcher import Launcher
from plugformer.sweeps.running.numbering import clear, numbered, places_for
from plugformer.sweeps.running.worker import Cell, reason_for
from plugformer.training import causality
from plugformer.training.folder import output_folder
from plugformer.training.job import Job


def run(args: Namespace) -> int:
    """Check every job, then train each into a numbered sub-folder of `out`."""
    grid = Grid.of(args.overrides, args.workspace)
    if len(grid.axes.get("out", ())) > 1:
        raise ConfigError("out takes one value. Each job gets a numbered folder inside it.")
    first = args.workspace.configure([*grid.fixed, *grid.arms[0]])
    launcher = Launcher.of(grid.axes, first)
    folder = output_folder(replace(first.run, out=str(launcher.folder)) if launcher.folder else first.run, "train")
    if (folder / MANIFEST).exists():
        raise ConfigError(f"out={folder} holds the results of `plugformer ablate`. Choose another folder.")
    overrides = [[*grid.fixed, *own] for own in grid.arms]
    refuse_varying_out(args.workspace, overrides)
    runs, with_init, notes = [], [], []
    probed: set[ModelSpec] = set()
    for index, own in enumerate(grid.arms):
        try:
            job = Job.prepare(args.workspace.configure(overrides[index]).for_model("train", *RUN_ROOTS))
            if causality.in_doubt(job) and (crash := causality.probe_once(job, probed)):
                print(f"warning: causality could not be probed: {reason_for(crash)}", file=sys.stderr)
        except PlugformerError as error:
            raise type(error)(f"In the job {' '.join([f'#{index}', *own])}: {error}") from None
        runs.append(job.run)
        notes += [*job.notes, job.starting_note]
        if job.blueprint.typed_init:
            with_init.append(job.blueprint)
    refuse_idle_init(*with_init)
    for note in filter(None, dict.fromkeys(notes)):
        print(note, file=sys.stderr)
    if first.run.overwrite and not first.run.resume:
        clear(folder, [run.pretrained for run in runs if run.pretrained is not None])
    cells = [
        Cell(" ".join([f"#{place.name}", *own]), texts, place, run.train.steps)
        for own, texts, place, run in zip(grid.arms, overrides, places_for(overrides, folder), runs, strict=True)
    ]
    begun = len({cell.folder for cell in cells} & {*numbered(folder)})
    print(f"{len(cells):,} jobs{f', {begun:,} of them begun earlier' if begun else ''}, in {folder}", flush=True)
    ran = launch(cells, launcher, args.workspace, folder, {}, console())
    print(f"Results are in {folder}. Compare them with `plugformer report`.")
    return 0 if ran and all(Outcome.read(cell.folder).status == COMPLETED for cell in cells) else 1
