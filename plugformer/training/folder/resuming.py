"""Resuming a run that began under other defaults. `stored/` pins the settings that it must keep."""

from dataclasses import replace
from pathlib import Path

from plugformer.checkpoints.format import Checkpoint
from plugformer.composition.config import Config
from plugformer.composition.overrides import merged
from plugformer.composition.spec import Tree
from plugformer.registry.errors import PlugformerError
from plugformer.stored.runs import CHECKPOINT, RUN, read_record
from plugformer.training.folder.claim import why_not_resumable
from plugformer.training.folder.record import describe
from plugformer.training.job import Job
from plugformer.training.setup.inherited import given_name, naming_what_is_taken_over


def _with_pins(config: Config, pinned: Tree, record: Tree) -> Config:
    """The pins go under the command, with the name of its task. Choosing a task drops the options that lie below."""
    named = {} if (task := given_name(config, "task")) is None else {"task": {"name": task}}
    return replace(config, experiment=merged([pinned, named, config.experiment]), resumed=record)


def job_in_folder(config: Config, folder: Path | None) -> Job:
    """`Job.prepare`. If it resumes a run with pinned settings, it gets those and that run's own tokenizer."""
    record = read_record(folder / RUN) if folder is not None and merged(config.layers).get("resume") else None
    if folder is None or record is None or (pinned := record["pinned_settings"]) is None:
        with naming_what_is_taken_over(config):
            return Job.prepare(config)
    try:
        saved = Checkpoint.find(folder / CHECKPOINT)
        tokenizer = None if saved is None else Checkpoint.open(saved, config.registry).tokenizer
        job = Job.prepare(_with_pins(config, pinned, record), tokenizer)
    except PlugformerError:  # it is another run, which `claimed` will refuse or replace
        return Job.prepare(config)
    job = replace(job, earlier_runs=record["earlier_runs"], pinned_settings=pinned)
    starts_again = job.run.overwrite and why_not_resumable(folder, describe(job))
    return Job.prepare(config) if starts_again else job
