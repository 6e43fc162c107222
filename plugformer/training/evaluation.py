"""Scoring a model on a task's validation split."""

import math
from collections import defaultdict
from itertools import islice

import torch
from torch import Tensor

from plugformer.components.architectures import Model
from plugformer.components.seeds import stream
from plugformer.registry.contracts.parts import perplexity
from plugformer.registry.contracts.training import Task
from plugformer.training.devices.dividing import dividing_batches
from plugformer.training.devices.hardware import Hardware
from plugformer.training.devices.parallel import ALONE, Ranks
from plugformer.training.job import Job
from plugformer.training.setup.mixture import Mixed
from plugformer.verify.trial import seeded


@torch.no_grad()
def evaluate(
    model: Model, task: Task, hardware: Hardware, batch_size: int, ranks: Ranks = ALONE, seed: int = 0
) -> dict[str, float]:
    """`val_loss`, per target over the whole validation split, and the task's own metrics.

    The ranks divide the batches of the loss, and those that the task's own metrics give to `map_batches`. Any noise
    in the model follows `seed`, and the batches are the same under every seed.
    """
    if isinstance(task, Mixed):
        found = {name: evaluate(model, its, hardware, batch_size, ranks, seed) for name, (its, _) in task.parts.items()}
        return _over_sources(found, {name: share for name, (_, share) in task.parts.items()})
    if not task.metric_names:
        return {}
    training = model.training
    model.eval()
    sums: dict[str, Tensor] = defaultdict(lambda: torch.zeros((), dtype=torch.float64, device=hardware.device))
    try:
        with stream("validation"), hardware.computing():
            batches = enumerate(task.validation(batch_size))
            while group := list(islice(batches, ranks.size)):
                index, batch = group[ranks.rank % len(group)]
                with seeded(hardware.device, seed, "validation", index):
                    loss = task.loss(model, hardware.move(batch))
                for name, value in {"count": loss.count, "val_loss": loss.total, **loss.sums}.items():
                    sums[name] += value if ranks.rank < len(group) else 0
            totals = {name: float(ranks.sum(value)) for name, value in sums.items()}
            count = totals.pop("count")
            metrics = {name: total / count for name, total in totals.items()}
            if math.isfinite(metrics["val_loss"]):
                with seeded(hardware.device, seed, "metrics"), dividing_batches(model, ranks):
                    metrics |= task.metrics(model, metrics["val_loss"])
            return metrics
    finally:
        model.train(training)


def final_metrics(model: Model, job: Job) -> dict[str, float]:
    """The metrics, and again as `name@length` for each of `eval.lengths`, in batches of no more tokens."""
    usual = evaluate(model, job.task, job.hardware, job.pass_size, job.ranks, job.run.seed)
    metrics = dict(usual)
    for length, task in job.at_lengths.items():
        size = max(1, job.pass_size * job.run.train.length // max(length, job.run.train.length))
        found = (
            usual
            if size == job.pass_size and _same_task(task, job.task)
            else evaluate(model, task, job.hardware, size, job.ranks, job.run.seed)
        )
        metrics |= {f"{name}@{length}": value for name, value in found.items()}
    if job.harness is not None and job.task.tokenizer is not None and math.isfinite(metrics.get("val_loss", 0)):
        with job.hardware.computing(), dividing_batches(model, job.ranks):
            metrics |= job.harness.suite.score(model, job.task.tokenizer, job.harness.length)
    return metrics


def _same_task(task: Task, other: Task) -> bool:
    """Whether one is an unchanged copy of the other, as a task at its own length usually is."""
    ours, theirs = vars(task), vars(other)
    if type(task) is not type(other) or ours.keys() != theirs.keys():
        return False
    return all(value is theirs[key] or (type(value) is int and value == theirs[key]) for key, value in ours.items())


def _over_sources(found: dict[str, dict[str, float]], shares: dict[str, float]) -> dict[str, float]:
    """Each source's metrics, after their means under the mixture's weights. A perplexity is that of the mean loss."""
    common = [name for name in next(iter(found.values())) if all(name in metrics for metrics in found.values())]
    means = {name: sum(share * found[source][name] for source, share in shares.items()) for name in common}
    if "perplexity" in means:
        means["perplexity"] = perplexity(means["val_loss"])
    return means | {f"{source}/{name}": value for source, metrics in found.items() for name, value in metrics.items()}
