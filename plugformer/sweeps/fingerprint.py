"""A hash of all that decides a run's result but its seed. It names the run's folder, so no result goes stale."""

import zlib
from contextlib import suppress
from pathlib import Path

import torch

from plugformer.blueprint import Blueprint
from plugformer.checkpoints.digests import code_digest, digest, tokens_digest
from plugformer.checkpoints.format import checked
from plugformer.composition.spec import Tree
from plugformer.registry.entries import Entry
from plugformer.sweeps.manifest import settings_of
from plugformer.training.job import Job
from plugformer.training.task_setup import create_task
from plugformer.zero_shot.suite import load_suite

_weights: dict[str, str] = {}


def settings(job: Job) -> Tree:
    return settings_of(job.blueprint.spec.to_data(), job.run.to_data(), job.data_hash)


def fingerprint(job: Job) -> str:
    choices, registry = [*job.blueprint.spec.choices(), *job.run.choices()], job.config.registry
    entries: list[Entry] = [registry[kind].find(choice.name) for kind, choice in choices]
    if any("backends" in entry.needs for entry in entries):
        entries += registry["backend"].values()
    code = sorted({code_digest(entry.origin) for entry in entries})
    # Options may name files, such as word vectors. The data has a hash of its own.
    texts = [value for kind, choice in choices if kind != "data" for _, value in choice.pairs if isinstance(value, str)]
    stamps = [stamp for text in texts if (stamp := _stamp(text))]
    start = _weights_digest(job.blueprint), job.earlier_runs, job.task.document_opening
    harness = job.harness and (job.harness.suite.targets, job.harness.length)
    return digest(settings(job), code, start, tokens_digest(job.task.tokenizer), stamps, harness)


def forget() -> None:
    """Source, weights and data are read once for each command."""
    code_digest.cache_clear()
    create_task.cache_clear()
    load_suite.cache_clear()
    _weights.clear()


def _weights_digest(blueprint: Blueprint) -> str | None:
    if (checkpoint := blueprint.checkpoint) is None:
        return None
    if checkpoint.source not in _weights:
        sums = {
            name: zlib.crc32(tensor.detach().flatten().view(torch.uint8).numpy().data)
            for name, tensor in checked(checkpoint, blueprint.original)
        }
        _weights[checkpoint.source] = digest(sums)
    return _weights[checkpoint.source]


def _stamp(file: str) -> tuple[str, int, int] | None:
    """A file may be too large to read for every run, so its size and time of writing stand for it."""
    with suppress(OSError, ValueError, RuntimeError):
        if (path := Path(file).expanduser()).is_file():
            return path.name, path.stat().st_size, path.stat().st_mtime_ns
    return None
