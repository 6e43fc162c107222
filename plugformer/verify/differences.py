"""Measures of how far a result is from the expected one."""

import torch
from torch import Tensor

from plugformer.components.precision import at_least_float32


def largest_error(actual: Tensor, expected: Tensor, scale: float) -> float:
    """The largest error of any element, as a share of `scale`."""
    return float((actual.detach().double() - expected.detach().double()).abs().max()) / scale


def is_close(actual: Tensor, expected: Tensor, tolerance: float, equal_nan: bool = False) -> bool:
    """Whether the shapes are equal, and every element is within `tolerance` of the largest finite expected value."""
    allowed = tolerance * float(expected.nan_to_num(0, 0, 0).abs().max())
    return actual.shape == expected.shape and torch.allclose(actual, expected, 0, allowed, equal_nan)


def vector_errors(actual: Tensor, expected: Tensor, floor: Tensor | float | None = None) -> Tensor:
    """The error of each vector along the last axis, as a share of its norm. NaN counts as infinite.

    A vector that is nearly zero would make any rounding look large, so a norm under `floor` counts as `floor`. By
    default that is the `typical_norm`.
    """
    expected = at_least_float32(expected.detach())
    floor = typical_norm(expected) if floor is None else floor
    norms = expected.norm(dim=-1).clamp(min=floor).clamp(min=1e-30)
    errors: Tensor = (actual.detach().to(expected.dtype) - expected).norm(dim=-1) / norms
    return errors.masked_fill(errors.isnan(), torch.inf)


def typical_norm(vectors: Tensor) -> Tensor:
    """The root mean square of the norms along the last axis."""
    norms: Tensor = vectors.detach().norm(dim=-1)
    return norms.square().mean().sqrt().clamp(min=1e-12)


def whole_error(actual: Tensor, expected: Tensor, floor: Tensor | float = 1e-12) -> float:
    """`vector_errors`, with the whole tensor taken as one vector."""
    return float(vector_errors(actual.flatten(), expected.flatten(), floor))
