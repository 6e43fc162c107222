"""`match=`: giving an arm the baseline's parameter count or FLOPs, by changing the width of its MLPs."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import cache

from plugformer.composition.overrides import key_of
from plugformer.registry.errors import ConfigError
from plugformer.sweeps.designing.variants import Variant
from plugformer.sweeps.manifest import Arm
from plugformer.training.job import Job

TOLERANCE = 0.01
ROUNDING_TOLERANCE = 0.002
"""A width that is a multiple of 8 runs faster, and is taken if its cost comes this near."""
COSTS = {"parameters": "parameters", "active_parameters": "active_parameters", "flops": "flops_per_token"}
WIDTH_KEYS = ("feedforward.hidden", "feedforward.ratio")
FIRST_GUESS = 1025


def costs_of(job: Job) -> dict[str, int]:
    return asdict(job.costs)


def matched_overrides(
    match: str, variant: Variant, job: Job, baseline: Arm, prepare: Callable[[Sequence[str]], Job]
) -> list[str] | None:
    """The variant's overrides, ending in the width that matches the baseline's cost.

    None if its `job` matches already. Such an arm is left alone, and so keeps the baseline's initial weights.
    """
    key = COSTS[match]
    target = baseline.costs[key]
    if _relative_error(costs_of(job)[key], target) <= TOLERANCE:
        return None
    for text in variant.own:
        if key_of(text) in WIDTH_KEYS and text not in baseline.overrides:
            raise ConfigError(f"match={match} would undo {text}. Leave one of them out.")
    layers = [layer for stack in job.blueprint.spec.stacks for layer in stack.layers]
    if not any("hidden" in layer.feedforward.options for layer in layers):
        raise ConfigError(
            f"match={match} sets feedforward.hidden, which feedforward={layers[0].feedforward.name} "
            "lacks. Make this arm the baseline, so that the others are matched to it, or leave match out."
        )

    def with_width(width: int) -> list[str]:
        return [*(text for text in variant.overrides if key_of(text) not in WIDTH_KEYS), f"feedforward.hidden={width}"]

    try:
        return with_width(matching_width(lambda width: costs_of(prepare(with_width(width)))[key], target))
    except ConfigError as error:
        raise ConfigError(f"match={match}: {error}") from None


def matching_width(cost_at: Callable[[int], int], target: int) -> int:
    """The width whose cost is nearest `target`, by the secant method. A linear cost takes two steps."""
    cost = cache(cost_at)
    previous, width = 1, FIRST_GUESS
    for _ in range(20):
        if width == previous or cost(width) == cost(previous):
            break
        slope = (cost(width) - cost(previous)) / (width - previous)
        previous, width = width, max(1, round(width + (target - cost(width)) / slope))
    rounded = max(8, 8 * round(width / 8))
    if _relative_error(cost(rounded), target) <= ROUNDING_TOLERANCE:
        return rounded
    if _relative_error(cost(width), target) > TOLERANCE:
        raise ConfigError(
            f"no MLP width comes within {TOLERANCE:.0%} of the baseline's {target:,}. The nearest, "
            f"feedforward.hidden={width}, gives {cost(width):,}. Change this arm's dim or depth."
        )
    return width


def _relative_error(cost: int, target: int) -> float:
    return abs(cost - target) / target
