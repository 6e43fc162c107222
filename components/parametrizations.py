"""Ways to scale a model's first weights, rates and multipliers with its size."""

from dataclasses import replace
from typing import Any

from plugformer.registry.contracts.parametrization import Growth, Parametrization, UpdateScale
from plugformer.registry.contracts.training import UpdateRule
from plugformer.registry.options import Count


class Standard(Parametrization):
    """The same `init` and the same rate at every size, so the best rate falls as the model widens."""


class MuP(Parametrization):
    """Keeps the size of every layer's update as it is at `base_dim`, and with it the best rate (Yang et al. 2022).

    With m the growth of its fan-in, a hidden matrix takes its first variance and Adam's rate over m. Tables and the
    head stay as at the base, and the logits are divided by m. Attention's scores go by 1 / head width.
    """

    check_with: tuple[dict[str, object], ...] = ({"base_dim": 16, "base_heads": 4},)

    def __init__(self, *, base_dim: Count | None = None, base_heads: Count | None = None) -> None:
        self.base_dim, self.base_heads = base_dim, base_heads

    def initial_std(self, growth: Growth) -> float:
        return 1.0 if growth.role == "head" else growth.inputs**-0.5

    def update(self, growth: Growth, rule: UpdateRule) -> UpdateScale:
        """Weight decay moves the other way, so that each step shrinks a weight by the same share at any width."""
        if growth.role == "head":
            return UpdateScale()
        lr = _for_muon(growth) if rule == "muon" else 1 / growth.inputs
        return UpdateScale(lr=lr, weight_decay=1 / lr)

    def logits(self, inputs: float) -> float:
        return 1 / inputs

    def scores(self, head_width: float) -> float:
        return 1 / head_width


class CompleteP(MuP):
    """`mup`, with each residual branch divided by L = depth / `base_depth`, and Adam's eps by m L (Dey et al. 2025)."""

    check_with = ({"base_dim": 16, "base_heads": 4, "base_depth": 1},)

    def __init__(self, *, base_depth: Count | None = None, **mup: Any) -> None:
        super().__init__(**mup)
        self.base_depth = base_depth

    def update(self, growth: Growth, rule: UpdateRule) -> UpdateScale:
        return replace(super().update(growth, rule), eps=1 / (growth.width * growth.depth))

    def branch(self, depth: float) -> float:
        return 1 / depth


def _for_muon(growth: Growth) -> float:
    """An update's spectral norm should go as sqrt(outputs / inputs). Muon's does, unless only one side has grown."""
    if growth.inputs == growth.outputs:
        return 1.0
    base_aspect = growth.aspect * growth.inputs / growth.outputs
    return float((min(1, growth.aspect) / min(1, base_aspect)) ** 0.5)
