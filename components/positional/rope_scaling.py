"""RoPE scaling for context extension: position interpolation (linear), Llama 3's scaling, and YaRN."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from plugformer.registry.errors import ConfigError

Scaling = Literal["linear", "llama3", "yarn"]

REQUIRED = object()
OPTIONS: dict[Scaling | None, dict[str, Any]] = {
    None: {},
    "linear": {"factor": REQUIRED},
    "llama3": {"factor": REQUIRED, "original_length": REQUIRED, "slow_turns": 1.0, "fast_turns": 4.0},
    "yarn": {
        "factor": REQUIRED,
        "original_length": REQUIRED,
        "slow_turns": 1.0,
        "fast_turns": 32.0,
        "magnitude": None,
        "whole_pairs": True,
    },
}
"""The options that each scaling reads, with their defaults."""


@dataclass(frozen=True)
class RopeScaling:
    """Divides RoPE's frequencies by `factor`.

    `linear` (position interpolation) divides them all (Chen et al. 2023). The others count each channel pair's full
    rotations over `original_length` tokens. They divide the frequencies with fewer than `slow_turns`, keep those with
    more than `fast_turns`, and interpolate between: linearly in the rotations (`llama3`, Grattafiori et al. 2024) or in
    the pair's index (`yarn`, YaRN, Peng et al. 2023). YaRN's beta_slow and beta_fast are these two thresholds.
    """

    scaling: Scaling
    factor: float
    original_length: int = 0
    slow_turns: float = 0.0
    fast_turns: float = 0.0
    magnitude: float = 1.0
    """Multiplies the rotated channels of queries and keys. It is YaRN's attention factor."""
    whole_pairs: bool = True
    """Whether YaRN's ramp is widened to start and end at whole indices."""

    @classmethod
    def of(cls, scaling: Scaling | None, **options: Any) -> "RopeScaling | None":
        """From `positional=rope`'s options, where None means not given."""
        given = {key: value for key, value in options.items() if value is not None}
        if idle := [key for key in given if key not in OPTIONS[scaling]]:
            readers = " or ".join(str(name) for name, read in OPTIONS.items() if idle[0] in read)
            raise ConfigError(
                f"positional.{idle[0]}={given[idle[0]]} would do nothing without positional.scaling={readers}. "
                f"Choose that, or set {' '.join(f'positional.{key}=null' for key in idle)}"
            )
        if scaling is None:
            return None
        values = OPTIONS[scaling] | given
        if missing := [f"positional.{key}=..." for key, value in values.items() if value is REQUIRED]:
            raise ConfigError(f"positional.scaling={scaling} needs {' and '.join(missing)}")
        if values.get("slow_turns", 0) >= values.get("fast_turns", 1):
            raise ConfigError(f"positional.slow_turns={values['slow_turns']} must be below positional.fast_turns.")
        if values.get("magnitude", 1) is None:
            values["magnitude"] = 1 + 0.1 * math.log(max(values["factor"], 1))
        return cls(scaling, **values)

    def __call__(self, frequencies: Tensor, base: float) -> Tensor:
        scaled = frequencies / self.factor
        if self.scaling == "linear":
            return scaled
        if self.scaling == "llama3":
            turns = frequencies * (self.original_length / math.tau)
            ramp = (turns - self.slow_turns) / (self.fast_turns - self.slow_turns)
            return scaled.lerp(frequencies, ramp.clamp(0, 1))
        # YaRN: the ramp runs over the channel pairs' indices.
        pairs = len(frequencies)
        first, last = (
            pairs * math.log(self.original_length / (math.tau * turns), base)
            for turns in (self.fast_turns, self.slow_turns)
        )
        if self.whole_pairs:
            first = math.floor(first)
            last = math.ceil(last)
        first = max(first, 0)
        last = min(last, 2 * pairs - 1)
        index = torch.arange(pairs, device=frequencies.device)
        ramp = (index - first) / (last - first if last != first else 1e-3)
        return frequencies.lerp(scaled, ramp.clamp(0, 1))
