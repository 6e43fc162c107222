"""How many steps a budget of tokens, FLOPs or seconds stands for."""

import math
from statistics import fmean

from plugformer.analysis.costs import count_parameters, training_flops
from plugformer.components.architectures import Model
from plugformer.components.seeds import derive, seed_generators, stream
from plugformer.composition.run import RunSpec
from plugformer.registry.contracts.training import Batch, Task
from plugformer.registry.errors import ConfigError
from plugformer.registry.limits import LARGEST_COUNT, refuse_above
from plugformer.training.optimisation.schedules import with_steps

FIRST_BATCHES, SAMPLED_BATCHES = 4, 64
"""The batches that are measured: the first few, and the larger number if those differ."""
NOMINAL_STEPS = 100
"""A timed run's `train.steps`. Its progress is told as a share of these."""
FIRST_GUESS = 2000
"""The steps that a timed run is assumed to take until it has made one. It allows for the longest default warm-up."""


def draw_batch(task: Task, seed: int, step: int, size: int) -> Batch:
    """A training batch, which follows from the arguments even if the task draws from a global generator."""
    seed_for_batch(seed, step)
    return task.batch(seed, step, size)


def seed_for_batch(seed: int, step: int) -> None:
    seed_generators(derive(seed, "batch", step))


@stream("budget")
def tokens_per_step(task: Task, run: RunSpec) -> float:
    """The tokens in a batch, or their mean in the first batches. It uses seed 0, so all seeds get the same plan."""

    def tokens_at(step: int) -> int:
        return task.tokens(draw_batch(task, 0, step, run.train.batch_size))

    counts = [tokens_at(step) for step in range(FIRST_BATCHES)]
    if len(set(counts)) > 1:
        counts += [tokens_at(step) for step in range(len(counts), SAMPLED_BATCHES)]
    return fmean(counts)


@stream("budget")
def flops_length(task: Task, run: RunSpec, by_document: bool = False) -> int:
    """The length at which FLOPs are counted: that of the row which holds the average token of the first batches.

    Attention's cost for a token is linear in the length of its row, so this gives the total over rows of any lengths.
    With `by_document`, each packed document counts as a row.
    """
    if run.train.flops_at_full_length or not run.train.steps:
        return run.train.length

    def lengths_at(step: int) -> list[int]:
        batch = draw_batch(task, 0, step, run.train.batch_size)
        packed = by_document and batch.get("documents") is not None
        return _document_lengths(batch) if packed else _row_lengths(task, batch)

    lengths = [length for step in range(FIRST_BATCHES) for length in lengths_at(step)]
    if len(set(lengths)) > 1:
        lengths += [length for step in range(FIRST_BATCHES, SAMPLED_BATCHES) for length in lengths_at(step)]
    return round(sum(length**2 for length in lengths) / sum(lengths)) if any(lengths) else run.train.length


def _row_lengths(task: Task, batch: Batch) -> list[int]:
    """Without padding. A source is a row of its own, and an image is a row of patches."""
    lengths: list[int] = []
    for ids, mask in (("inputs", "mask"), ("source", "source_mask")):
        if ids in batch:
            side = {key: batch[key] for key in (ids, mask) if batch.get(key) is not None}
            rows = len(side[ids])
            if mask in side:
                lengths += side[mask].reshape(rows, -1).sum(1).tolist()
            elif rows:
                lengths += [side[ids].shape[1] if side[ids].ndim == 2 else task.tokens(batch) // rows] * rows
    return lengths


def _document_lengths(batch: Batch) -> list[int]:
    """Without padding."""
    rows, mask = batch["documents"], batch.get("mask")
    real = rows if mask is None else [row[its.bool()] for row, its in zip(rows, mask, strict=True)]
    return [length for row in real for length in row.unique_consecutive(return_counts=True)[1].tolist()]


def budget_in_tokens(run: RunSpec, task: Task, outline: Model) -> float | None:
    """The tokens that the run is to read; None if steps or seconds set its length."""
    key, amount = run.train.budget or (None, 0.0)
    if key == "flops":
        return amount / training_flops(outline, flops_length(task, run))
    if key == "tokens_per_parameter":
        return amount * count_parameters(outline)
    return amount if key == "tokens" else None


def with_budget(run: RunSpec, task: Task, outline: Model) -> RunSpec:
    """The run with the `train.steps` that should spend its budget. Where batches differ, the trainer revises them."""
    if run.train.budget is None:
        return run
    if (tokens := budget_in_tokens(run, task, outline)) is None:
        return with_steps(run, NOMINAL_STEPS)
    key, amount = run.train.budget
    if not (per_step := tokens_per_step(task, run)):
        raise ConfigError(f"train.{key} cannot be spent: task={run.task.name} counts no tokens. Use train.steps.")
    steps = round(tokens / per_step, 6)
    refuse_above(LARGEST_COUNT, steps, f"train.{key}={amount:g}, at {steps:.3g} steps,")
    return with_steps(run, max(1, math.ceil(steps)))


def planned_flops(task: Task, run: RunSpec, outline: Model) -> float | None:
    """The FLOPs that a run will spend on training; None for a timed run."""
    if run.train.seconds is not None:
        return None
    tokens = run.train.steps and run.train.steps * tokens_per_step(task, run)
    return tokens * training_flops(outline, flops_length(task, run))


def steps_at_pace(budget: float, steps: int, spent: float) -> int:
    """How many steps fit in a `budget` of tokens or seconds, if `steps` have `spent` so much. It is `steps` at the end.

    A schedule that is laid over so many steps is as far along as the budget is.
    """
    return max(steps, math.ceil(round(steps * budget / max(spent, 1e-6), 6))) if steps else FIRST_GUESS


def length_notes(task: Task, run: RunSpec, steps: int) -> list[str]:
    """Notes on the number of steps, which a budget may have set: several epochs, or a warm-up that never ends."""
    notes, rows = [], task.rows_in_training_data()
    if rows and (passes := steps * run.train.batch_size / rows) >= 1.05:
        notes.append(f"This run repeats its training data: {steps:,} steps read it {passes:,.1f} times over.")
    if run.train.budget is not None and (run.train.warmup or 0) >= steps:
        notes.append(f"Warning: the budget gives {steps:,} steps, all within train.warmup={run.train.warmup}.")
    return notes
