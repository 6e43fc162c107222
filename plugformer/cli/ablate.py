"""plugformer ablate"""

from argparse import ArgumentParser, Namespace

from plugformer.cli.progress import train_with_progress
from plugformer.cli.shared import add_overrides, console
from plugformer.composition.sweep import resolve_sweep
from plugformer.registry.errors import ConfigError, PlugformerError
from plugformer.sweeps import report
from plugformer.sweeps.grid import Grid
from plugformer.sweeps.launch import Cell, launch
from plugformer.training.job import Job, create_task
from plugformer.training.runs import output_folder


def add_arguments(parser: ArgumentParser) -> None:
    add_overrides(parser)


def run(args: Namespace) -> int:
    create_task.cache_clear()
    grid = Grid.of(args.overrides, args.workspace)
    for key in ("seed", "seeds", "out"):
        if len(grid.axes.get(key, ())) > 1:
            raise ConfigError(f"{key} takes one value in ablate. Each arm runs seeds=N times, from seed=S on.")
    jobs = []
    for arm in grid.arms:
        try:
            jobs.append(Job.prepare(args.workspace.configure([*grid.fixed, *arm])))
        except PlugformerError as error:
            raise type(error)(f"In the arm {' '.join(arm)}: {error}" if arm else str(error)) from None
    if len({(job.run.tokenizer, job.run.data, job.run.task) for job in jobs}) > 1:
        raise ConfigError("These arms differ in task, data or tokenizer, so their losses cannot be compared.")
    first = jobs[0]
    folder = output_folder(first.run, "ablate")
    seeds = range(first.run.seed, first.run.seed + resolve_sweep(first.config.experiment, first.config.typed).seeds)
    arms = []
    for index, arm in enumerate(grid.arms):
        labels = {seed: [*arm, f"seed={seed}"] for seed in seeds}
        place = folder / f"arm-{index}"
        arms.append((arm, {s: Cell(" ".join(own), grid.fixed + own, place / f"seed-{s}") for s, own in labels.items()}))
    print(f"{len(arms)} arms x {len(seeds)} seeds, into {folder}", flush=True)
    launch([cell for _, cells in arms for cell in cells.values()], args.workspace, folder, train_with_progress)
    summary = report.summarise(arms)
    report.write(summary, folder)
    console().print(report.table(summary))
    return int(any(arm["n"] < len(seeds) for arm in summary["arms"]))
