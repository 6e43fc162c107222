"""Parametrizations: how a model's initial weights, learning rates and multipliers scale with its size."""

from dataclasses import replace
from typing import Any

from plugformer.registry.contracts.parametrization import Growth, Parametrization, UpdateScale
from plugformer.registry.contracts.training import UpdateRule
from plugformer.registry.options import Count


class Standard(Parametrization):
    """Standard parametrization (SP): the same `init` and learning rate at every size.

    The best learning rate then falls as the model widens.
    """


class MuP(Parametrization):
    """Maximal update parametrization (muP): the best learning rate transfers across widths (Yang et al. 2022).

    Let m be a matrix's fan-in divided by its fan-in at `base_dim`. A hidden matrix has its initial variance and its
    Adam learning rate divided by m. Embeddings and the head stay as at the base width, and the logits are divided by m.
    Attention scores scale as 1 / head width, in place of its inverse square root.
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
    """CompleteP: muP that also transfers the learning rate across depths (Dey et al. 2025).

    With L = depth / `base_depth` and m = dim / `base_dim`, each residual branch is divided by L, and Adam's eps by m L.
    """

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
