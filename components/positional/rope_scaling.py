"""Slowing RoPE's rotations, so that a model reads sequences longer than those it was trained on."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from plugformer.registry.errors import ConfigError

Scaling = Literal["linear", "llama3", "yarn"]

NEEDED = object()
OPTIONS: dict[Scaling | None, dict[str, Any]] = {
    None: {},
    "linear": {"factor": NEEDED},
    "llama3": {"factor": NEEDED, "original_length": NEEDED, "slow_turns": 1.0, "fast_turns": 4.0},
    "yarn": {
        "factor": NEEDED,
        "original_length": NEEDED,
        "slow_turns": 1.0,
        "fast_turns": 32.0,
        "magnitude": None,
        "whole_pairs": True,
    },
}
"""The options that each scaling reads, with their defaults."""


@dataclass(frozen=True)
class RopeScaling:
    """Divides frequencies by `factor`.

    `linear` divides them all (Chen et al. 2023). The others count each channel pair's turns over `original_length`
    tokens: they divide those below `slow_turns`, keep those above `fast_turns`, and blend between, linearly in the
    turns (`llama3`, Grattafiori et al. 2024) or in the pair's index (`yarn`, Peng et al. 2023).
    """

    scaling: Scaling
    factor: float
    original_length: int = 0
    slow_turns: float = 0.0
    fast_turns: float = 0.0
    magnitude: float = 1.0
    """Multiplies the rotated channels of queries and keys."""
    whole_pairs: bool = True
    """Whether YaRN's blend is widened to start and end at whole indices."""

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
        if missing := [f"positional.{key}=..." for key, value in values.items() if value is NEEDED]:
            raise ConfigError(f"positional.scaling={scaling} needs {' and '.join(missing)}")
        if values.get("slow_turns", 0) >= values.get("fast_turns", 1):
            raise ConfigError(f"positional.slow_turns={values['slow_turns']} must be below positional.fast_turns.")
        if values.get("magnitude", 1) is None:
            values["magnitude"] = 1 + 0.1 * math.log(max(values["factor"], 1))
        return cls(scaling, **values)

    def __call__(self, frequencies: Tensor, base: float) -> Tensor:
        slowed = frequencies / self.factor
        if self.scaling == "linear":
            return slowed
        if self.scaling == "llama3":
            turns = frequencies * (self.original_length / math.tau)
            return slowed.lerp(
                frequencies, ((turns - self.slow_turns) / (self.fast_turns - self.slow_turns)).clamp(0, 1)
            )
        pairs = len(frequencies)
        first, last = (
            pairs * math.log(self.original_length / (math.tau * turns), base)
            for turns in (self.fast_turns, self.slow_turns)
        )
        if self.whole_pairs:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * pairs - 1)
        index = torch.arange(pairs, device=frequencies.device)
        return frequencies.lerp(slowed, ((index - first) / (last - first or 1e-3)).clamp(0, 1))
