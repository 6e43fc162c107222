"""The parametrization contract: how first weights, rates and multipliers follow a model's width and depth."""

from dataclasses import dataclass

from plugformer.registry.contracts.training import ParameterRole, UpdateRule


@dataclass(frozen=True)
class Growth:
    """One parameter's sizes as multiples of those in the base model: muP's width multipliers."""

    role: ParameterRole
    """A head's last matrix counts as "head" whether or not it says so."""
    inputs: float = 1.0
    """The growth of a matrix's fan-in. It is 1 for a table or a vector."""
    outputs: float = 1.0
    width: float = 1.0
    """The growth of the model's `dim`."""
    depth: float = 1.0
    """The growth of its stack's number of layers. It is 1 outside the layers."""
    aspect: float = 1.0
    """A matrix's outputs over its inputs, at its present size."""
    std: float = 1.0
    """The growth of its layer's own `std`, which a part may have computed from `dim`."""


@dataclass(frozen=True)
class UpdateScale:
    """Multipliers for one parameter's settings in its optimizer."""

    lr: float = 1.0
    weight_decay: float = 1.0
    eps: float = 1.0


class Parametrization:
    """Every method gives a multiplier, and must give 1 at the base size. A base that is None is the model's own."""

    base_dim: int | None = None
    base_heads: int | None = None
    """With None, the model is taken to have grown by adding heads, from no fewer than one."""
    base_depth: int | None = None

    def initial_std(self, growth: Growth) -> float:
        """Multiplies the standard deviation that `init` would give a `Linear` or `Table` in the base model."""
        return 1.0

    def update(self, growth: Growth, rule: UpdateRule) -> UpdateScale:
        return UpdateScale()

    def logits(self, inputs: float) -> float:
        """Multiplies the input of the head's last matrix, given the growth of its fan-in."""
        return 1.0

    def scores(self, head_width: float) -> float:
        """Multiplies the scale that attention's scores have in the base model, given the growth of a head's width."""
        return float(head_width**-0.5)

    def branch(self, depth: float) -> float:
        """Multiplies what each sublayer adds to the residual stream, given the growth of its stack's depth."""
        return 1.0
