"""plugformer train"""

import sys
from argparse import ArgumentParser, Namespace

from plugformer.cli import multirun
from plugformer.cli.progress import train_with_progress
from plugformer.cli.shared import add_overrides
from plugformer.composition.run import RUN_ROOTS
from plugformer.training.folder import output_folder
from plugformer.training.job import Job, create_task


def add_arguments(parser: ArgumentParser) -> None:
    add_overrides(parser)


def run(args: Namespace) -> int:
    create_task.cache_clear()
    if args.multirun:
        return multirun.run(args)
    job = Job.prepare(args.workspace.configure(args.overrides).for_model("train", *RUN_ROOTS))
    folder = output_folder(job.run, "train")
    for note in job.notes if job.ranks.leads else ():
        print(note, file=sys.stderr)
    result = train_with_progress(job, folder, "train")
    if job.ranks.leads:
        print(f"Results are in {folder}")
    return 0 if result["status"] == "completed" else 1
