"""plugformer ablate"""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from itertools import count

from plugformer.cli.report import publish
from plugformer.cli.shared import add_overrides, console
from plugformer.registry.errors import ConfigError
from plugformer.sweeps.designing.plan import RUNS, Plan, Planner
from plugformer.sweeps.fingerprint import forget
from plugformer.sweeps.manifest import MANIFEST, Sweep
from plugformer.sweeps.outcomes import Outcome
from plugformer.sweeps.reporting.files import FILES
from plugformer.sweeps.reporting.tables import COSTS, Table, cost_cells, costs_shown, printable
from plugformer.sweeps.reporting.terminal import show_table
from plugformer.sweeps.running.launch import launch
from plugformer.sweeps.running.worker import Cell
from plugformer.training.folder import RESULT, RUN
from plugformer.training.job import create_task


def add_arguments(parser: ArgumentParser) -> None:
    add_overrides(parser)
    parser.add_argument("--dry-run", action="store_true", help="check every arm and print the plan, and train nothing")


def run(args: Namespace) -> int:
    create_task.cache_clear()
    forget()
    plan = Planner(args.overrides, args.workspace).plan()
    folder = plan.folder
    if any((place / name).exists() for place in (folder, folder / "0") for name in (RUN, RESULT)):
        raise ConfigError(f"out={folder} holds the results of `plugformer train`. Choose another folder.")
    waiting = [cell for cell in plan.cells if plan.overwrite or not Outcome.read(cell.folder).settled]
    _announce(plan, waiting)
    if args.dry_run:
        return 0
    if (folder / MANIFEST).exists():
        _retire_report(plan)
    for cell in waiting if plan.overwrite else ():
        (cell.folder / RESULT).unlink(missing_ok=True)
    plan.sweep.write(folder)
    try:
        if waiting:
            keys = {"resume": not plan.overwrite, "overwrite": plan.overwrite}
            launch(waiting, plan.launcher, args.workspace, folder, keys, console())
    except KeyboardInterrupt:
        print(f"The runs so far are in {folder}. Run the command again to carry on.", file=sys.stderr)
        raise
    return 0 if publish(plan.sweep, folder).whole else 1


def _retire_report(plan: Plan) -> None:
    """The last report must not pass for this sweep's. It is put aside if it covers runs that the new one will not."""
    folder = plan.folder
    files = [folder / name for name in FILES if (folder / name).exists()]
    covered = {folder / run.folder for arm in Sweep.read(folder).arms for run in arm.runs}
    if files and not covered <= {cell.folder for cell in plan.cells}:
        aside = next(place for n in count(1) if not (place := folder / "earlier" / str(n)).exists())
        aside.mkdir(parents=True)
        for file in files:
            file.rename(aside / file.name)
        print(f"The earlier report is now in {aside}", flush=True)
    for file in files:
        file.unlink(missing_ok=True)


def _announce(plan: Plan, waiting: Sequence[Cell]) -> None:
    screen = console()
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
    lines.append(f"{len(waiting):,} to run and {len(plan.cells) - len(waiting):,} already finished, in {plan.folder}")
    screen.print("", *map(printable, lines), sep="\n", soft_wrap=True)
