"""p-RoPE, which leaves RoPE's slowest channels unrotated."""

from dataclasses import dataclass
from typing import Literal

import torch.nn.functional as F
from torch import Tensor

from plugformer.components.positional.rope import Rotary
from plugformer.registry.errors import ConfigError
from plugformer.registry.options import Positive, Share


@dataclass(frozen=True)
class FastestPairs:
    """Keeps the frequencies of the first `count` pairs of channels, divided by `factor`, and stops the others."""

    count: int
    factor: float
    magnitude: float = 1.0

    def __call__(self, frequencies: Tensor, base: float) -> Tensor:
        return F.pad(frequencies[: self.count] / self.factor, (0, len(frequencies) - self.count))


class ProportionalRope(Rotary):
    """Proportional RoPE (p-RoPE): only the fastest `share` of RoPE's channel pairs rotate (Barbero et al. 2024).

    Those keep the frequencies that they have in a whole head, where partial RoPE spreads all of them over fewer
    channels. `factor` divides the frequencies, to extend the context.
    """

    graph_safe = True
    alternatives = ()
    carries = ("base", "layout")
    check_with = ({},)

    def __init__(
        self,
        head_dim: int,
        *,
        share: Share = 0.75,
        base: Positive = 10000.0,
        layout: Literal["half", "interleaved"] = "half",
        factor: Positive = 1.0,
    ) -> None:
        if head_dim % 2 or not (count := int(share * head_dim // 2)):
            raise ConfigError(f"positional.share={share:g} with head_dim={head_dim} gives no whole pairs to rotate.")
        super().__init__(head_dim, base=base, layout=layout)
        self.stretch = FastestPairs(count, factor)
