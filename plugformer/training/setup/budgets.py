"""How many steps a budget of tokens, FLOPs or seconds stands for."""

import math
from statistics import fmean

from plugformer.analysis.costs import count_parameters, training_flops
from plugformer.components.architectures import Model
from plugformer.components.seeds import derive, seed_generators, stream
from plugformer.composition.run import RunSpec
from plugformer.registry.contracts.training import Batch, Task
from plugformer.registry.limits import LARGEST_COUNT, refuse_above
from plugformer.training.optimisation.schedules import with_steps

SAMPLED_BATCHES = 64
NOMINAL_STEPS = 100
"""A timed run's `train.steps`. Its progress is told as a share of these."""
FIRST_GUESS = 2000
"""The steps that a timed run is assumed to take until it has made one. It allows for the longest default warm-up."""


def draw_batch(task: Task, seed: int, step: int, size: int) -> Batch:
    """A training batch, which follows from the arguments even if the task draws from a global generator."""
    seed_generators(derive(seed, "batch", step))
    return task.batch(seed, step, size)


@stream("budget")
def tokens_per_step(task: Task, run: RunSpec) -> float:
    """The tokens in a batch, or their mean where batches differ. It uses seed 0, so all seeds get the same steps."""

    def tokens_at(step: int) -> int:
        return task.tokens(draw_batch(task, 0, step, run.train.batch_size))

    counts = [tokens_at(step) for step in range(4)]
    if len(set(counts)) > 1:
        counts += [tokens_at(step) for step in range(len(counts), SAMPLED_BATCHES)]
    return max(1.0, fmean(counts))


def with_budget(run: RunSpec, task: Task, outline: Model) -> RunSpec:
    """The run with the fewest `train.steps` that spend its budget."""
    if run.train.budget is None:
        return run
    key, amount = run.train.budget
    if key == "seconds":
        return with_steps(run, NOMINAL_STEPS)
    if key == "flops":
        tokens = amount / training_flops(outline, run.train.length)
    else:
        tokens = amount * (1 if key == "tokens" else count_parameters(outline))
    steps = round(tokens / tokens_per_step(task, run), 6)
    refuse_above(LARGEST_COUNT, steps, f"train.{key}={amount:g}, at {steps:.3g} steps,")
    return with_steps(run, max(1, math.ceil(steps)))


def planned_flops(task: Task, run: RunSpec, outline: Model) -> float | None:
    """The FLOPs that a run will spend on training; None for a timed run."""
    if run.train.seconds is not None:
        return None
    return run.train.steps and run.train.steps * tokens_per_step(task, run) * training_flops(outline, run.train.length)


def steps_in_time(budget: float, steps: int, seconds: float) -> int:
    """How many steps fit in `budget` seconds, at the pace of `steps` in `seconds`. It is `steps` once time is up."""
    return max(steps, math.ceil(steps * budget / max(seconds, 1e-6))) if steps else FIRST_GUESS


def length_notes(task: Task, run: RunSpec, steps: int) -> list[str]:
    """Notes on the number of steps, which a budget may have set: several epochs, or a warm-up that never ends."""
    notes, rows = [], task.rows_in_training_data()
    if rows and (passes := steps * run.train.batch_size / rows) >= 1.05:
        notes.append(f"This run repeats its training data: {steps:,} steps read it {passes:,.1f} times over.")
    if run.train.budget is not None and (run.train.warmup or 0) >= steps:
        notes.append(f"Warning: the budget gives {steps:,} steps, all within train.warmup={run.train.warmup}.")
    return notes
