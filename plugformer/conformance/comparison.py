"""Deciding whether two results that a law says are equal differ by more than rounding."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from plugformer.verify.differences import largest_error
from plugformer.verify.tolerances import ROUNDING_FACTOR


class Violation(Exception):
    """Raised by a law's test, with what it found."""


@dataclass(frozen=True)
class Comparison:
    """Two results that should be equal, and how far apart they are."""

    what: str
    input: str
    """The input that gave them, in words."""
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


def holds_in_float64(found: Sequence[Comparison], exact: Sequence[Comparison]) -> bool:
    """Whether the same comparisons were all made in float64, and all hold there."""
    return len(exact) == len(found) and all(comparison.holds for comparison in exact)


def first_real_miss(found: Sequence[Comparison], exact: Sequence[Comparison]) -> Comparison | None:
    """The first miss that rounding does not explain, given the same comparisons made in float64.

    Large random weights can amplify rounding past the tolerance. A miss is put down to that only if the law holds
    in float64, and the expected side is itself about as far from its float64 value.
    """
    if not holds_in_float64(found, exact):
        return next(comparison for comparison in found if not comparison.holds)
    for rough, fine in zip(found, exact, strict=True):
        if not rough.holds:
            own_rounding = largest_error(rough.expected, fine.expected, rough.largest)
            if not rough.error <= ROUNDING_FACTOR * own_rounding:
                return rough
    return None


def rounding_hint(miss: Comparison, found: Sequence[Comparison], exact: Sequence[Comparison]) -> str:
    """A sentence for the report if the miss looks like a loss of precision, or else an empty string."""
    if holds_in_float64(found, exact):
        return (
            ". It holds in float64, so this looks like rounding, though more of it than the other side has: a step "
            "may run in lower precision, or take the difference of large numbers"
        )
    if miss.error <= ROUNDING_FACTOR * miss.tolerance < 0.01:
        return ". So little looks like rounding, if the part casts to a fixed type; float64 did not remove it"
    return ""
