"""What a ladder takes from its smallest size: the base of each arm's parametrization, and perhaps its rate."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from plugformer.sweeps.designing.variants import Variant
from plugformer.sweeps.manifest import Arm, Sweep
from plugformer.sweeps.reporting.summary import summarise
from plugformer.training.job import Job


def smallest_rungs(arms: Sequence[Arm]) -> list[int]:
    """For each arm, the place of the same arm at the size where it has fewest parameters; of equals, the first."""
    keys = [(arm.task, *arm.unsized) for arm in arms]
    smallest: dict[tuple[str, ...], int] = {}
    for place in sorted(range(len(arms)), key=lambda place: arms[place].costs["parameters"]):
        smallest.setdefault(keys[place], place)
    return [smallest[key] for key in keys]


def with_base(variant: Variant, job: Job, smallest: Job) -> Variant:
    """The variant, with its smallest size for whichever of its parametrization's bases are not given."""
    options, spec = job.blueprint.spec.parametrization.options, smallest.blueprint.spec
    sizes = {"base_dim": spec.dim}
    if options.get("base_dim") in (None, spec.dim):  # the heads of some other width are not known
        sizes["base_heads"] = spec.stacks[-1].own.heads
    sizes["base_depth"] = len(spec.stacks[-1].layers)
    added = [f"parametrization.{key}={size}" for key, size in sizes.items() if options.get(key, 0) is None]
    return replace(variant, shared=[*variant.shared, *added]) if added and job.run.pretrained is None else variant


def with_carried_rates(sweep: Sweep, folder: Path) -> Sweep:
    """Each larger size keeps only the rate that is best so far at the smallest."""
    summaries, arms = summarise(sweep, folder).arms, []
    for place, (arm, smallest) in enumerate(zip(sweep.arms, smallest_rungs(sweep.arms), strict=True)):
        if place != smallest:
            rate = summaries[smallest].lr
            note = f"train.lr={rate:g} is carried up from {sweep.arms[smallest].size}."
            if "parametrization" not in arm.settings:
                note = f"Warning: {note} Without parametrization=mup, it is likely to be too high for a wider model."
            arm = replace(arm, runs=[run for run in arm.runs if run.lr == rate], notes=[*arm.notes, note])
        arms.append(arm)
    return replace(sweep, arms=arms)
