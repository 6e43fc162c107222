"""plugformer eval"""

import json
import sys
from argparse import ArgumentParser, Namespace

from plugformer.blueprint import refuse_idle_init
from plugformer.cli.shared import add_overrides, configs, refuse_hydra_keys
from plugformer.training.causality import refuse_leaks
from plugformer.training.evaluation import final_metrics
from plugformer.training.job import create_task
from plugformer.training.log import finite_or_null
from plugformer.training.scoring import scoring_job


def add_arguments(parser: ArgumentParser) -> None:
    add_overrides(parser)
    parser.add_argument("--input", metavar="FILE", help="score this whole file or folder")
    parser.add_argument("--json", action="store_true", help="print one line of JSON for each model")


def run(args: Namespace) -> int:
    create_task.cache_clear()
    refuse_hydra_keys(args, "eval")
    jobs = [(label, *scoring_job(config, args.input)) for label, config in configs(args)]
    refuse_idle_init(*(job.blueprint for _, job, _ in jobs))
    for _, job, _ in jobs:
        refuse_leaks(job, "scored")
    for note in dict.fromkeys(note for _, job, notes in jobs for note in notes if job.ranks.leads):
        print(note, file=sys.stderr)
    for label, job, notes in jobs:
        with job.ranks.joined(job.hardware):
            metrics = final_metrics(job.blueprint.create().to(job.hardware.device).float(), job)
        if not job.ranks.leads:
            continue
        if args.json:
            length = job.run.train.length if "length" in job.config.registry["task"][job.run.task.name].needs else None
            about = {"task": job.run.task.name, "length": length, "data_hash": job.data_hash, "notes": notes}
            print(json.dumps({**({"overrides": label} if label else {}), **finite_or_null(metrics), **about}))
        else:
            figures = ", ".join(f"{name} {value:.4f}" for name, value in metrics.items())
            print(f"{label or job.run.task.name}: {figures}", flush=True)
    return 0
