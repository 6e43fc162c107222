"""Carrying out an ablation's plan, and publishing its report."""

from collections.abc import Sequence
from itertools import count
from pathlib import Path

from rich.console import Console

from plugformer.composition.workspace import Workspace
from plugformer.registry.errors import ConfigError
from plugformer.stored.runs import RESULT, RUN
from plugformer.sweeps.analysis.summary import Summary, summarise
from plugformer.sweeps.designing.ladders import smallest_rungs
from plugformer.sweeps.designing.plan import RUNS, Plan
from plugformer.sweeps.manifest import MANIFEST, Sweep
from plugformer.sweeps.outcomes import Outcome
from plugformer.sweeps.reporting.files import FIGURES, FILES, write_report
from plugformer.sweeps.reporting.formats.terminal import show, show_table
from plugformer.sweeps.reporting.tables import COSTS, Table, cost_cells, costs_shown, printable
from plugformer.sweeps.running.launch import launch, resources_for
from plugformer.sweeps.running.worker import Cell
from plugformer.utils.storage import remove
from plugformer.workflows.session import Terminal


def carry_out(plan: Plan, workspace: Workspace, terminal: Terminal, dry_run: bool) -> Summary:
    """A dry run writes nothing, and sums up what the folder holds already."""
    folder = plan.folder
    if any((place / name).exists() for place in (folder, folder / "0") for name in (RUN, RESULT)):
        raise ConfigError(f"out={folder} holds the results of `plugformer train`. Choose another folder.")
    expected = plan.pruned_by_carried_lr()
    _announce(expected, _waiting(plan, expected.cells), terminal.console())
    if dry_run:
        return summarise(expected.sweep, folder)
    if (folder / MANIFEST).exists():
        _retire_report(expected, terminal)
    waiting = _waiting(plan, plan.cells)
    for cell in waiting if plan.overwrite else ():
        (cell.folder / RESULT).unlink(missing_ok=True)
    # Going by all the runs, and not those that are left, gives a resumed run the threads that it would have had.
    resources = resources_for(plan.cells, plan.launcher, workspace)
    try:
        for stage in _stages(plan):
            (current := plan.pruned_by_carried_lr()).sweep.write(folder)
            due = {cell.folder for cell in waiting} & {cell.folder for cell in current.cells}
            if cells := [cell for cell in stage if cell.folder in due]:
                keys = {"resume": not plan.overwrite, "overwrite": plan.overwrite}
                launch(cells, plan.launcher, resources, workspace, folder, keys, terminal.console())
    except KeyboardInterrupt:
        terminal.note(f"The runs so far are in {folder}. Run the command again to carry on.")
        raise
    return publish(current.sweep, folder, terminal.console())


def _waiting(plan: Plan, cells: Sequence[Cell]) -> list[Cell]:
    return [cell for cell in cells if plan.overwrite or not Outcome.read(cell.folder).settled]


def _stages(plan: Plan) -> list[list[Cell]]:
    """A rate can be carried up only once the smallest size has run."""
    if not plan.carries_lr:
        return [plan.cells]
    first = plan.cells_of([plan.sweep.arms[place] for place in smallest_rungs(plan.sweep.arms)])
    folders = {cell.folder for cell in first}
    return [first, [cell for cell in plan.cells if cell.folder not in folders]]


def publish(sweep: Sweep, folder: Path, screen: Console, metric: str | None = None) -> Summary:
    summary = summarise(sweep, folder, metric)
    write_report(summary, folder)
    show(summary, screen)
    screen.print(f"\nWrote {folder / 'report.html'}, {', '.join(FILES[:-1])} and {FIGURES}/.", soft_wrap=True)
    return summary


def _retire_report(plan: Plan, terminal: Terminal) -> None:
    """The last report must not pass for this sweep's. It is put aside if it covers runs that the new one will not."""
    folder = plan.folder
    files = [folder / name for name in (*FILES, FIGURES) if (folder / name).exists()]
    covered = {folder / run.folder for arm in Sweep.read(folder).arms for run in arm.runs}
    if files and not covered <= {cell.folder for cell in plan.cells}:
        aside = next(place for n in count(1) if not (place := folder / "earlier" / str(n)).exists())
        aside.mkdir(parents=True)
        for file in files:
            file.rename(aside / file.name)
        terminal.say(f"The earlier report is now in {aside}")
    for file in files:
        remove(file)


def _announce(plan: Plan, waiting: Sequence[Cell], screen: Console) -> None:
    for group in plan.groups:
        arms = [plan.sweep.arms[i] for i in group.members]
        keys = costs_shown([arm.costs for arm in arms], ("parameters", "active_parameters", "flops_per_token"))
        rows = [[arm.name, *cost_cells(arm.costs, keys), str(len(arm.runs)), " ".join(arm.matched)] for arm in arms]
        columns = ["arm", *(COSTS[key][0] for key in keys), "runs"]
        if any(arm.matched for arm in arms):
            columns.append("matched by")
        title = f"Plan for {group.name}: {group.metric} against {arms[0].name}"
        notes = [group.note] if group.note else []
        rows = [row[: len(columns)] for row in rows]
        show_table(Table(title, columns, rows, notes, words=(0, len(keys) + 2)), screen)
    lines = [*plan.remarks, *plan.sweep.notes]
    if unused := {*plan.folder.glob(f"{RUNS}/*/seed-*")} - {cell.folder for cell in plan.cells}:
        lines.append(
            f"{len(unused):,} earlier runs here have other settings, data or code. They are kept, and not used."
        )
    flops = [plan.flops[cell.folder.relative_to(plan.folder).as_posix()] for cell in plan.cells]
    if any(flops):
        timed = ", apart from the runs under train.seconds" * (None in flops)
        lines.append(f"Training takes {sum(filter(None, flops)):.3g} FLOPs in all{timed}.")
    lines.append(f"{len(waiting):,} to run and {len(plan.cells) - len(waiting):,} already finished, in {plan.folder}")
    screen.print("", *map(printable, lines), sep="\n", soft_wrap=True)
