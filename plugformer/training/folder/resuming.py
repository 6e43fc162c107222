"""Resuming a run that began under other defaults. `stored/` pins the settings that it must keep."""

from dataclasses import replace
from pathlib import Path

from plugformer.checkpoints.format import Checkpoint
from plugformer.composition.config import Config
from plugformer.composition.overrides import merged
from plugformer.registry.errors import PlugformerError
from plugformer.stored.runs import CHECKPOINT, RUN, read_record
from plugformer.training.folder.claim import why_not_resumable
from plugformer.training.folder.record import describe
from plugformer.training.job import Job
from plugformer.training.setup.inherited import naming_what_is_taken_over


def job_in_folder(config: Config, folder: Path | None) -> Job:
    """`Job.prepare`. If it resumes a run with pinned settings, it gets those and that run's own tokenizer."""
    record = read_record(folder / RUN) if folder is not None and merged(config.layers).get("resume") else None
    if folder is None or record is None or (pinned := record["pinned_settings"]) is None:
        with naming_what_is_taken_over(config):
            return Job.prepare(config)
    try:
        saved = Checkpoint.find(folder / CHECKPOINT)
        tokenizer = None if saved is None else Checkpoint.open(saved, config.registry).tokenizer
        job = Job.prepare(replace(config, experiment=merged([pinned, config.experiment]), resumed=record), tokenizer)
    except PlugformerError:  # it is another run, which `claimed` will refuse or replace
        return Job.prepare(config)
    job = replace(job, earlier_runs=record["earlier_runs"], pinned_settings=pinned)
    starts_again = job.run.overwrite and why_not_resumable(folder, describe(job))
    return Job.prepare(config) if starts_again else job
