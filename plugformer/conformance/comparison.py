"""Deciding whether two results that should be equal differ by more than rounding."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

TOLERANCES = {torch.float64: 1e-6, torch.float32: 1e-5, torch.float16: 2e-2, torch.bfloat16: 1e-1}
"""The error allowed, relative to the largest output or gradient. Half precision can show only gross faults."""
TF32_TOLERANCE = TOLERANCES[torch.float16]
"""TF32 keeps 10 bits of each factor, as float16 does."""
NOISE = 10
"""How many times the expected side's own rounding error a difference may be, and still count as rounding."""


class Violation(Exception):
    """What a law found."""


@dataclass(frozen=True)
class Comparison:
    what: str
    input: str
    expected: Tensor
    largest: float
    error: float
    """As a share of `largest`."""
    tolerance: float

    @property
    def holds(self) -> bool:
        return self.error <= self.tolerance

    def __str__(self) -> str:
        return f"{self.what} by {self.error:.1e} of the largest value; {self.tolerance:.0e} is allowed"


def gap(actual: Tensor, expected: Tensor, largest: float) -> float:
    return float((actual.detach().double() - expected.detach().double()).abs().max()) / largest


def vector_errors(actual: Tensor, expected: Tensor, least: Tensor | None = None) -> Tensor:
    """Each last-axis vector's error, over max(its norm, the RMS of all the norms, `least`). NaN counts as infinite."""
    actual, expected = actual.detach().double(), expected.detach().double()
    sizes = expected.norm(dim=-1)
    sizes = sizes.maximum(sizes.square().mean().sqrt()).clamp(min=1e-12)
    errors: Tensor = (actual - expected).norm(dim=-1) / (sizes if least is None else sizes.maximum(least))
    return errors.masked_fill(errors.isnan(), torch.inf)


def holds_throughout(found: Sequence[Comparison], exact: Sequence[Comparison]) -> bool:
    """Whether the same comparisons were all made in float64, and all hold there."""
    return len(exact) == len(found) and all(comparison.holds for comparison in exact)


def unexplained(found: Sequence[Comparison], exact: Sequence[Comparison]) -> Comparison | None:
    """The first miss that rounding does not explain, given the same comparisons made in float64.

    Large random weights can amplify rounding past the tolerance. A miss is put down to that only if the law holds
    in float64, and the expected side is itself about as far from its float64 value.
    """
    if not holds_throughout(found, exact):
        return next(comparison for comparison in found if not comparison.holds)
    for rough, fine in zip(found, exact, strict=True):
        if not rough.holds and not rough.error <= NOISE * gap(rough.expected, fine.expected, rough.largest):
            return rough
    return None


def likeness_to_rounding(miss: Comparison, found: Sequence[Comparison], exact: Sequence[Comparison]) -> str:
    """A remark on a miss that may be no fault of logic, or else nothing."""
    if holds_throughout(found, exact):
        return (
            ". It holds in float64, so this looks like rounding, though more of it than the other side has: a step "
            "may run in lower precision, or take the difference of large numbers"
        )
    if miss.error <= NOISE * miss.tolerance < 0.01:
        return ". So little looks like rounding, if the part casts to a fixed type; float64 did not remove it"
    return ""
