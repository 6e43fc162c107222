import torch
from torch import Tensor

import plugformer


class ValueResidual(plugformer.Modifier):
    """Later layers attend over a v_1 + b v_n, where v_1 are the first layer's values (Zhou et al. 2024).

    Each layer learns its own a and b, which start at one half.
    """

    graph_safe = True

    def __init__(self, layer: int) -> None:
        super().__init__()
        self.mix = torch.nn.Parameter(torch.full((2,), 0.5)) if layer else None

    def modify_value(self, value: Tensor, x: Tensor, context: plugformer.Context) -> Tensor:
        if self.mix is None:
            context.publish("first_values", value)
            return value
        first = context.read("first_values")
        if first is None or first.shape != value.shape:
            raise plugformer.ConfigError("modifiers.value_residual must be on in layer 0 too, with the same heads.")
        return self.mix[0] * first + self.mix[1] * value
