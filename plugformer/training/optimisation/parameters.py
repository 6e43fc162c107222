"""An optimizer's parameter groups: which parameters are frozen, what each is, and how muP scales its updates."""

import re
from collections import Counter
from collections.abc import Sequence
from fnmatch import fnmatchcase
from itertools import accumulate
from typing import Any

import torch
from torch import nn

from plugformer.components.architectures import Model
from plugformer.components.model.stack import Stack
from plugformer.components.parameter_roles import role_of
from plugformer.composition.parametrize import parametrization_of, power_of_dim
from plugformer.composition.spec import Choice
from plugformer.registry.catalog import Registry
from plugformer.registry.contracts.parametrization import UpdateScale
from plugformer.registry.contracts.training import NamedParameter, Optimizer, Parameters, UpdateRule
from plugformer.registry.errors import ConfigError, PluginError, suggest


def sort_parameters(model: Model) -> Parameters:
    """A parameter with at most one axis longer than 1 is a vector, even a norm weight of shape [1, 1, dim]."""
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


def check_coverage(model: Model, choice: Choice, optimizers: Sequence[torch.optim.Optimizer]) -> None:
    """Refuse optimizers that update a trainable parameter twice or never."""
    updates = Counter(id(p) for optimizer in optimizers for group in optimizer.param_groups for p in group["params"])
    times = {name: updates[id(parameter)] for name, parameter in model.named_parameters() if parameter.requires_grad}
    if odd := [name for name, count in times.items() if count != 1]:
        more = f", and {len(odd) - 1} more not exactly once" if len(odd) > 1 else ""
        raise PluginError(
            f"optimizer={choice.name} updates {odd[0]} {times[odd[0]]} times in a step{more}. "
            "Its create() must give each of `hidden`, `outer` and `vectors` to one optimizer. "
            "To leave some untrained, use train.freeze."
        )


def freeze(model: nn.Module, patterns: Sequence[str]) -> set[nn.Module]:
    """`train.freeze`: apply shell patterns in order, where one that starts with `!` takes its matches back.

    A pattern matches a parameter by its own name, or by that of a module around it. Returns the modules in which
    nothing is left to train.
    """
    if not patterns:
        return set()
    parameters = dict(model.named_parameters())
    paths = {name: list(accumulate(name.split("."), "{}.{}".format)) for name in parameters}
    frozen: set[str] = set()
    for pattern in patterns:
        bare = pattern.removeprefix("!")
        matches = {name for name in parameters if any(fnmatchcase(path, bare) for path in paths[name])}
        if not matches:
            known = list(dict.fromkeys(path for each in paths.values() for path in each))
            raise ConfigError(f"train.freeze holds {pattern}, which matches no parameter. {_hint(bare, known)}")
        if bare != pattern and not frozen & matches:
            raise ConfigError(f"train.freeze holds {pattern}, which takes nothing back. Put '*' before it.")
        frozen = frozen | matches if bare == pattern else frozen - matches
    for name in frozen:
        parameters[name].requires_grad_(False)
    if not any(parameter.requires_grad for parameter in parameters.values()):
        raise ConfigError(f"train.freeze={list(patterns)} leaves nothing to train. Take some back, as with '!head'.")
    flags = {module: {parameter.requires_grad for parameter in module.parameters()} for module in model.modules()}
    return {module for module, trained in flags.items() if trained == {False}}


def _hint(pattern: str, known: list[str]) -> str:
    if pattern == "head":
        return "A tied head has none of its own: its weights are the embedding's."
    if any(fnmatchcase(path, f"*.{pattern}") for path in known):
        return f"Did you mean '*.{pattern}'?"
    return suggest(pattern, known)


def scale_groups(
    model: Model, choice: Choice, maker: Optimizer, optimizers: Sequence[torch.optim.Optimizer], registry: Registry
) -> None:
    """Split each parameter group by how the parametrization scales learning rate, weight decay and eps."""
    if not model.construction.weight_growth:
        return
    rules, names = parametrization_of(model.spec, registry), {p: name for name, p in model.named_parameters()}

    def scale_of(parameter: nn.Parameter, rule: UpdateRule) -> UpdateScale:
        name = names[parameter]
        scale = rules.update(growth := model.construction.weight_growth[name], rule)
        if growth.role != "embedding":
            return scale
        # An embedding whose output is scaled up with the width is kept that much smaller, and so are its updates.
        excess = growth.width ** power_of_dim(model.get_submodule(name.rpartition(".")[0]))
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
