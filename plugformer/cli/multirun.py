"""plugformer train -m"""

from argparse import Namespace
from dataclasses import replace

from plugformer.cli.shared import console
from plugformer.composition.run import RUN_ROOTS
from plugformer.registry.errors import ConfigError, PlugformerError
from plugformer.sweeps.grid import Grid
from plugformer.sweeps.launch import launch
from plugformer.sweeps.launcher import Launcher
from plugformer.sweeps.manifest import MANIFEST
from plugformer.sweeps.outcomes import COMPLETED, Outcome
from plugformer.sweeps.worker import Cell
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
    cells = []
    for index, own in enumerate(grid.arms):
        overrides, label = [*grid.fixed, *own], " ".join([f"#{index}", *own])
        try:
            job = Job.prepare(args.workspace.configure(overrides).for_model("train", *RUN_ROOTS))
        except PlugformerError as error:
            raise type(error)(f"In the job {label}: {error}") from None
        cells.append(Cell(label, overrides, folder / str(index), job.run.train.steps))
    print(f"{len(cells):,} jobs, in {folder}", flush=True)
    ran = launch(cells, launcher, args.workspace, folder, {}, console())
    print(f"Results are in {folder}. Compare them with `plugformer report`.")
    return 0 if ran and all(Outcome.read(cell.folder).status == COMPLETED for cell in cells) else 1
