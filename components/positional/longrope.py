"""LongRoPE: RoPE with a searched rescale factor for each frequency."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

import torch
from torch import Tensor

from plugformer.components.positional.rope import Rotary
from plugformer.registry.errors import ConfigError
from plugformer.registry.options import Bounds, Count, Positive, Share


@dataclass(frozen=True)
class PairFactors:
    """Divides the frequency of each channel pair by a factor of its own."""

    factors: tuple[float, ...]
    magnitude: float

    def __call__(self, frequencies: Tensor, base: float) -> Tensor:
        # They are filled in on the device. A CUDA graph cannot copy from the host, and a buffer would be cast.
        return frequencies / torch.stack([frequencies.new_full((), factor) for factor in self.factors])


class LongRope(Rotary):
    """LongRoPE, as in Phi-3: RoPE with a factor for each frequency, from a short or a long set (Ding et al. 2024).

        t = position x base^(-2i / width) / factors[i] for channel pair i

    The rotated channels are multiplied by `magnitude`, the attention factor. By default that is
    sqrt(1 + log(extended_length / original_length) / log(original_length)).

    A model whose `max_length` is above `original_length` uses `long_factors` at every length. Any other uses
    `short_factors`, and reads at most `original_length` tokens. The set never changes with the input, since a token's
    logits would then depend on how many tokens follow it. The other options are those of `rope`.
    """

    graph_safe = True
    carries = ("base", "layout", "fraction", "width")
    check_with = tuple(
        {"short_factors": [1.0, 1.5], "long_factors": [2.0, 8.0], "width": 4, "extended_length": 1 << 20} | original
        for original in ({"original_length": 1 << 16}, {"original_length": 4})
    )

    def __init__(
        self,
        head_dim: int,
        max_length: int,
        *,
        short_factors: tuple[Positive, ...],
        long_factors: tuple[Positive, ...],
        original_length: Annotated[int, Bounds(at_least=2)],
        extended_length: Count,
        magnitude: Positive | None = None,
        base: Positive = 10000.0,
        layout: Literal["half", "interleaved"] = "half",
        fraction: Share = 1.0,
        width: Count | None = None,
    ) -> None:
        super().__init__(head_dim, base=base, layout=layout, fraction=fraction, width=width)
        for name, factors in (("short_factors", short_factors), ("long_factors", long_factors)):
            if len(factors) != self.width // 2:
                raise ConfigError(
                    f"positional.{name} has {len(factors)} numbers, and a rotary width of {self.width} needs "
                    f"{self.width // 2}. Give one for each pair of channels."
                )
        factors = long_factors if max_length > original_length else short_factors
        magnitude = magnitude or attention_factor(extended_length / original_length, original_length)
        self.stretch = PairFactors(tuple(factors), magnitude)
        self.limit = None if factors == long_factors else original_length

    def too_long(self, length: int) -> str:
        return (
            f"A sequence of {length} tokens is beyond the {self.limit} that LongRoPE's short factors are for. "
            f"Shorten it, or add the override max_length={length} (or more) to use the long factors at every length."
        )


def attention_factor(factor: float, original_length: int) -> float:
    """For a context that is `factor` times the original."""
    return math.sqrt(1 + math.log(max(factor, 1), original_length))
