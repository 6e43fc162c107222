"""plugformer train -m"""

import json
from argparse import Namespace

from plugformer.cli.progress import train_with_progress
from plugformer.cli.shared import configs
from plugformer.composition.run import RUN_ROOTS
from plugformer.sweeps.launch import Cell, launch
from plugformer.training.job import Job
from plugformer.training.runs import RESULT, output_folder


def run(args: Namespace) -> int:
    """Check every job, then train each into a numbered sub-folder of `out`."""
    jobs = [(label, Job.prepare(config.for_model("train", *RUN_ROOTS))) for label, config in configs(args)]
    folder = output_folder(jobs[0][1].run, "train")
    cells = [Cell(label or "train", list(job.config.overrides), folder / str(i)) for i, (label, job) in enumerate(jobs)]
    launch(cells, args.workspace, folder, train_with_progress)
    print(f"Results are in {folder}")
    return int(any(json.loads((cell.folder / RESULT).read_text("utf-8"))["status"] != "completed" for cell in cells))
