"""What each of a run's metrics means, so that a report compares like with like."""

import hashlib
from collections import Counter

from plugformer.checkpoints.digests import digest
from plugformer.components.seeds import stream
from plugformer.registry.contracts.parts import IGNORED
from plugformer.registry.contracts.training import MetricIdentity, Task
from plugformer.training.job import Job

PER_TARGET = ("val_loss", "perplexity", "accuracy")


def metric_identities(job: Job) -> dict[str, list[str]]:
    """Each metric's quantity, targets and unit, also at each of `eval.lengths`. The task is part of the quantity."""
    choice = job.run.task
    options = {key: value for key, value in choice.pairs if key not in job.task.comparable_options}
    found = {}
    for suffix, task in [("", job.task), *((f"@{length}", task) for length, task in job.at_lengths.items())]:
        for name in task.metric_names:
            quantity, targets, unit = task.metric_identity(name) or _assumed(name, task, job.data_hash)
            found[name + suffix] = [f"{quantity}{suffix} of {choice.name} {digest(options)}", targets, unit]
    harness = {} if job.harness is None else job.harness.suite.targets
    return found | {name: [name, targets, ""] for name, targets in harness.items()}


def _assumed(metric: str, task: Task, data_hash: str) -> MetricIdentity:
    """For a task that does not say."""
    quantity = "cross-entropy" if metric in ("val_loss", "perplexity", "bits_per_byte") else metric
    return MetricIdentity(quantity, digest(data_hash, _targets_hash(task) if metric in PER_TARGET else None))


def _targets_hash(task: Task) -> str:
    """Of how often each class or token is a target, since their order follows the lengths; or else of the bytes."""
    counts, others = Counter[int](), hashlib.sha256()
    with stream("validation"):
        for batch in task.validation(64):
            if (targets := batch.get("targets")) is not None and not targets.is_floating_point():
                counts.update(targets[targets != IGNORED].tolist())
            else:
                for tensor in batch.values() if targets is None else [targets]:
                    others.update(tensor.double().numpy().tobytes())
    return digest(sorted(counts.items()), others.hexdigest())
