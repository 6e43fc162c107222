"""The parametrization contract: how initial weights, learning rates and multipliers scale with width and depth."""

from dataclasses import dataclass

from plugformer.registry.contracts.training import ParameterRole, UpdateRule


@dataclass(frozen=True)
class Growth:
    """muP's width multipliers: one parameter's sizes, as multiples of those in the base model."""

    role: ParameterRole
    """As in `NamedParameter`. A head's last matrix counts as "head" whether or not it says so."""
    inputs: float = 1.0
    """The growth of a matrix's fan-in. It is 1 for an embedding or a vector."""
    outputs: float = 1.0
    """The growth of its fan-out."""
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
    """Multipliers for one parameter's learning rate, weight decay and epsilon."""

    lr: float = 1.0
    weight_decay: float = 1.0
    eps: float = 1.0


class Parametrization:
    """A scaling rule, such as muP. Each method gives a multiplier, which must be 1 at the base size.

    The bundled ones apply to most parts unaided, through forward hooks on the sublayers and on any head that is no
    `LanguageHead`; saving and replayed steps allow for those hooks. A part may need to declare `Block.branch_ends`,
    `Optimizer.update_rule_of`, `power_of_dim` or `width_options`. A head whose loss reads a weight without calling its
    layer is refused, unless it subclasses `LanguageHead` or checks `is_plain` first.
    """

    base_dim: int | None = None
    """The base model's width. None takes the model's own, and a run that would train that way is refused."""
    base_heads: int | None = None
    """The base model's heads. With None, the model is taken to have grown by adding heads, from no fewer than one."""
    base_depth: int | None = None
    """The base model's depth. None takes the model's own, and is refused likewise unless the stacks' depths differ."""

    def initial_std(self, growth: Growth) -> float:
        """Multiplies the standard deviation that `init` would give a `Linear` or `Table` in the base model."""
        return 1.0

    def update(self, growth: Growth, rule: UpdateRule) -> UpdateScale:
        """An `UpdateScale` for the parameter that `Growth` describes, under the rule "adam" or "muon"."""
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
