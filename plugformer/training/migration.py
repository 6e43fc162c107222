"""Runs whose record has no `metric_identities`. They were framed, batched and validated by older rules."""

from dataclasses import replace
from pathlib import Path

from plugformer.checkpoints.format import Checkpoint
from plugformer.checkpoints.inferred_opening import packed_documents
from plugformer.composition.overrides import merged
from plugformer.composition.spec import Tree
from plugformer.registry.errors import PlugformerError
from plugformer.training.claim import describe, obstacle_to
from plugformer.training.folder import CHECKPOINT, RUN, read_record
from plugformer.training.job import Job


def task_of(record: Tree) -> Tree:
    """The task with today's options, set so that it validates as it did for this run."""
    task: Tree = record["run"]["task"]
    added: dict[str, Tree] = {
        "lm": {"whole_documents": not packed_documents(record)},
        "seq2seq": {"bleu_tokenizer": "auto"},
    }
    return added.get(task["name"], {}) | task


def as_begun(job: Job, folder: Path) -> Job:
    """The job, or one that goes on with the tokens and the batches of the older run that it resumes."""
    record = read_record(folder / RUN) if job.run.resume else None
    if record is None or ("metric_identities" in record and not record.get("migrated")):
        return job
    try:
        tokenizer = Checkpoint.open(folder / CHECKPOINT, job.config.registry).tokenizer
        stored = {key: value for key in ("start_token", "eos") if (value := record["model"].get(key)) is not None}
        if job.run.task.name == "lm":
            stored["task"] = {"whole_documents": task_of(record).get("whole_documents", True)}
        begun = Job.prepare(replace(job.config, experiment=merged([stored, job.config.experiment])), tokenizer)
    except PlugformerError:  # it has saved nothing yet, or is another run, which is refused later
        return job
    begun = replace(begun, earlier_runs=0, migrated=True, runs_at_once=job.runs_at_once)
    return job if obstacle_to(folder, describe(begun)) else begun
