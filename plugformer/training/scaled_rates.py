"""Giving each parameter the rate, weight decay and eps that the model's parametrization asks for."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from plugformer.components.architectures import Model
from plugformer.components.weights import Drawn
from plugformer.composition.parametrize import parametrization_of, power_of_dim
from plugformer.composition.spec import Choice
from plugformer.registry.catalog import Registry
from plugformer.registry.contracts.parametrization import UpdateScale
from plugformer.registry.contracts.training import Optimizer, UpdateRule
from plugformer.registry.errors import ConfigError, PluginWarning


def scale_rates(
    model: Model, choice: Choice, maker: Optimizer, optimizers: Sequence[torch.optim.Optimizer], registry: Registry
) -> None:
    """Split each of the optimizers' groups into those whose parameters are scaled alike."""
    if not model.weight_growth:
        return
    rules, names = parametrization_of(model.spec, registry), {p: name for name, p in model.named_parameters()}

    def scale_of(parameter: nn.Parameter, rule: UpdateRule) -> UpdateScale:
        name = names[parameter]
        scale = rules.update(growth := model.weight_growth[name], rule)
        owner = model.get_submodule(name.rpartition(".")[0])
        if growth.role == "hidden" and growth.inputs != growth.outputs and not isinstance(owner, nn.Linear | Drawn):
            message = f"The rate of {name} is scaled as if it were [outputs, inputs]. If not, use plugformer.Linear."
            warnings.warn(message, PluginWarning, stacklevel=2)
        if growth.role != "embedding":
            return scale
        # A table that is multiplied by more than at the base is kept smaller by as much, and so are its updates.
        excess = growth.width ** power_of_dim(owner)
        return UpdateScale(scale.lr / excess, scale.weight_decay * excess, scale.eps * excess)

    for optimizer in optimizers:
        if (rule := maker.update_rule_of(optimizer)) is None:
            raise ConfigError(
                f"parametrization={model.spec.parametrization.name} cannot tell how optimizer={choice.name} should be "
                f"scaled. Use adamw or muon, or define its update_rule_of() if {type(optimizer).__name__} acts as one."
            )
        groups: list[dict[str, Any]] = []
        for group in optimizer.param_groups:
            alike: dict[UpdateScale, list[nn.Parameter]] = {}
            for parameter in group["params"]:
                alike.setdefault(scale_of(parameter, rule), []).append(parameter)
            for scale, parameters in alike.items():
                scaled = {key: group[key] * factor for key, factor in vars(scale).items() if key in group}
                groups.append(group | scaled | {"params": parameters})
        optimizer.param_groups[:] = groups
