"""Telling an optimizer what each parameter is."""

import re
import warnings
from collections import Counter

import torch
from torch import nn

from plugformer.components.architectures import Model
from plugformer.components.model.stack import Stack
from plugformer.components.parameter_roles import role_of
from plugformer.registry.contracts.training import NamedParameter, Parameters
from plugformer.registry.errors import PluginWarning


def sort_parameters(model: Model) -> Parameters:
    """A parameter with at most one axis longer than 1 is a vector, so a gain of shape [1, 1, dim] is one too."""
    layers = [layer for stack in model.modules() if isinstance(stack, Stack) for layer in stack.layers]
    modules = [module for layer in layers for module in layer.modules() if not isinstance(module, nn.Embedding)]
    inside = {id(parameter) for module in modules for parameter in module.parameters(recurse=False)}
    groups, stacks = Parameters([], [], []), [role.name for role in model.roles]
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        role = role_of(name, parameter, model.get_submodule(name.rpartition(".")[0]))
        stack = top if (top := name.partition(".")[0]) in stacks else None
        layer = re.match(rf"{stack}\.layers\.(\d+)\.", name)
        groups.named.append(NamedParameter(name, parameter, role, stack, int(layer[1]) if layer else None))
        if role == "vector":
            groups.vectors.append(parameter)
        elif id(parameter) in inside and parameter.ndim == 2:
            groups.hidden.append(parameter)
        else:
            groups.outer.append(parameter)
            if id(parameter) in inside and role != "filter" and min(parameter.shape[-2:]) > 1:
                groups.stacked.append(parameter)
    return groups


def check_coverage(name: str, optimizers: list[torch.optim.Optimizer], parameters: Parameters) -> None:
    """Warn of a parameter that is updated twice or never. Freezing some may be meant, so it is not refused."""
    updates = Counter(id(p) for optimizer in optimizers for group in optimizer.param_groups for p in group["params"])
    if odd := [each for each in parameters.named if updates[id(each.parameter)] != 1]:
        more = f", and {len(odd) - 1} more not exactly once" * (len(odd) > 1)
        message = f"optimizer={name} updates {odd[0].name} {updates[id(odd[0].parameter)]} times in a step{more}."
        warnings.warn(message, PluginWarning, stacklevel=2)
