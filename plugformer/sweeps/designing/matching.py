"""Bringing an arm's cost level with the baseline's, through the width of its MLPs."""

from collections.abc import Callable, Sequence
from functools import cache

from plugformer.composition.overrides import key_of
from plugformer.registry.errors import ConfigError

TOLERANCE = 0.01
CLOSE_ENOUGH = 0.002
"""A width that is a multiple of 8 runs faster, and is taken if it comes this near."""
COSTS = {"parameters": "parameters", "active_parameters": "active_parameters", "flops": "flops_per_token"}
WIDTH_KEYS = ("feedforward.hidden", "feedforward.ratio")
WIDE = 1025


def with_width(overrides: Sequence[str], hidden: int) -> list[str]:
    return [*(text for text in overrides if key_of(text) not in WIDTH_KEYS), f"feedforward.hidden={hidden}"]


def matching_width(cost_at: Callable[[int], int], target: int) -> int:
    """The width whose cost is nearest `target`. A cost is usually linear in it, which two secant steps confirm."""
    cost = cache(cost_at)
    previous, width = 1, WIDE
    for _ in range(20):
        if width == previous or cost(width) == cost(previous):
            break
        slope = (cost(width) - cost(previous)) / (width - previous)
        previous, width = width, max(1, round(width + (target - cost(width)) / slope))
    if error(cost(rounded := max(8, 8 * round(width / 8))), target) <= CLOSE_ENOUGH:
        return rounded
    if error(cost(width), target) > TOLERANCE:
        raise ConfigError(
            f"no MLP width comes within {TOLERANCE:.0%} of the baseline's {target:,}. The nearest, "
            f"feedforward.hidden={width}, gives {cost(width):,}. Change this arm's dim or depth."
        )
    return width


def error(cost: int, target: int) -> float:
    return abs(cost - target) / target
