"""Where a run's rate starts to depend on its length. Up to there, a longer run takes the very same steps."""

from dataclasses import replace

from plugformer.composition.run import RunSpec
from plugformer.registry.catalog import Registry
from plugformer.registry.errors import ConfigError
from plugformer.training.schedules import rate_factors, warmup_of

FAR = 1000
"""A run this many times as long stands in for all longer runs."""


def with_steps(run: RunSpec, steps: int) -> RunSpec:
    return replace(run, train=replace(run.train, steps=steps))


def shared_steps(run: RunSpec, steps: int, registry: Registry) -> int:
    """How many first steps have the same rate in `run` as they would have if it had `steps` steps."""
    ours, theirs = rate_factors(run, registry), rate_factors(with_steps(run, steps), registry)
    both = min(run.train.steps, steps)
    return next((step for step in range(both) if ours(step) != theirs(step)), both)


def steps_before_decay(run: RunSpec, registry: Registry) -> int:
    """Refuses a run that shares no more than its warm-up with longer ones."""
    far = with_steps(run, FAR * max(1, run.train.steps))
    if (warmup := warmup_of(run)) != warmup_of(far):
        raise ConfigError(
            "train.extendable=true needs a warm-up that stays the same in a longer run, and by default it grows with "
            f"train.steps. Add train.warmup={warmup}, which is this run's, or another number."
        )
    if (shared := shared_steps(run, far.train.steps, registry)) <= warmup + 1:
        raise ConfigError(
            f"train.extendable=true would keep nothing of use: under schedule={run.schedule.name}, this run's rate "
            "depends on train.steps from the end of the warm-up on. Use schedule=trapezoid with a schedule.decay "
            "that leaves a level stretch, or schedule=constant or inverse_sqrt."
        )
    return shared
