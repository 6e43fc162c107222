"""plugformer train"""

import sys
from argparse import ArgumentParser, Namespace

from plugformer.blueprint import refuse_idle_init
from plugformer.cli import multirun
from plugformer.cli.progress import train_with_progress
from plugformer.cli.shared import add_overrides, refuse_hydra_keys
from plugformer.composition.run import RUN_ROOTS
from plugformer.sweeps import fingerprint
from plugformer.training import causality
from plugformer.training.folder import RUN, output_folder
from plugformer.training.job import Job, create_task


def add_arguments(parser: ArgumentParser) -> None:
    add_overrides(parser)


def run(args: Namespace) -> int:
    create_task.cache_clear()
    fingerprint.forget()
    if args.multirun:
        return multirun.run(args)
    refuse_hydra_keys(args, "a single run")
    job = Job.prepare(args.workspace.configure(args.overrides).for_model("train", *RUN_ROOTS))
    folder = output_folder(job.run, "train")
    if not (job.run.resume and (folder / RUN).exists()):  # a sweep's job goes on with the overrides that it began with
        refuse_idle_init(job.blueprint)
    causality.refuse_leaks(job, "trained")
    for note in filter(None, [*job.notes, job.starting_note]) if job.ranks.leads else ():
        print(note, file=sys.stderr)
    result = train_with_progress(job, folder, "train")
    if job.ranks.leads:
        print(f"Results are in {folder}")
    return 0 if result["status"] == "completed" else 1
