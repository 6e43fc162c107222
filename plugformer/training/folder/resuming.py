"""Resuming a run whose process was lost, or which began under other defaults. `stored/` pins those it must keep."""

from collections.abc import Iterable
from dataclasses import replace
from operator import itemgetter
from pathlib import Path

from plugformer.checkpoints.format import Checkpoint
from plugformer.composition.config import Config
from plugformer.composition.overrides import key_of, merged
from plugformer.composition.run import RUN_ROOTS
from plugformer.composition.spec import Tree
from plugformer.identity.runs import dotted
from plugformer.registry.errors import PlugformerError
from plugformer.stored.runs import CHECKPOINT, RUN, read_record
from plugformer.training.folder.claim import why_not_resumable
from plugformer.training.folder.record import describe
from plugformer.training.job import Job
from plugformer.training.setup.inherited import given_name, naming_what_is_taken_over
from plugformer.utils.storage import write_text

PINS_DEPEND_ON = {"task", "data", "pretrained", "experiment"}
LAUNCH_FILE = ".launch"
"""Holds the id of the launch that last trained in the run's folder."""


def mark_launch(folder: Path, launch_id: str) -> None:
    """Call it once the folder holds nothing but this launch's own work."""
    write_text(folder / LAUNCH_FILE, launch_id)


def resuming_launch(config: Config, folder: Path, launch_id: str) -> Config:
    """A launch that finds its own mark has been restarted or requeued. It resumes, even under `overwrite=true`."""
    path = folder / LAUNCH_FILE
    restarted = path.exists() and path.read_text("utf-8") == launch_id
    return config.using(resume=True, overwrite=False) if restarted else config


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


def job_like(config: Config, record: Tree) -> Job:
    """A job of the same sweep as the run in `record`, under that run's pinned settings. It makes its own tokenizer."""
    pinned = record["pinned_settings"]
    of_run = {key: value for key, value in pinned.items() if key in RUN_ROOTS}
    job = Job.prepare(_with_pins(config, of_run, record))
    model = job.blueprint.spec.to_data()  # the pins of the model are special tokens, which follow from the tokenizer
    return replace(job, pinned_settings={key: model.get(key) for key in pinned} | of_run)


def nearest_record(records: Iterable[Tree], overrides: Iterable[str]) -> Tree | None:
    """That of the run whose command is most like these overrides. Pins suit only the same task, reader and start."""
    wanted = set(overrides)
    differences = ((wanted.symmetric_difference(record["overrides"]), record) for record in records)
    suited = [(len(its), record) for its, record in differences if PINS_DEPEND_ON.isdisjoint(map(key_of, its))]
    return min(suited, key=itemgetter(0))[1] if suited else None


def pinned_note(records: Iterable[Tree]) -> str:
    pins = {f"{key}={str(value).lower()}" for its in records for key, value in dotted(its["pinned_settings"]).items()}
    return f"An earlier release began this sweep, so it keeps that release's rules, with {' '.join(sorted(pins))}."
