"""Applying a parametrization to a model that has been assembled: each weight's growth, and the multipliers."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, cast

from torch import nn

from plugformer.components.architectures import Model
from plugformer.components.heads import LanguageHead
from plugformer.components.multipliers import Multiplier, Place
from plugformer.components.parameter_roles import role_of
from plugformer.components.weights import Drawn, Linear
from plugformer.composition.growth import Outline, Widening
from plugformer.composition.spec import Choice, ModelSpec
from plugformer.registry.catalog import Registry
from plugformer.registry.contracts.attention import Attention
from plugformer.registry.contracts.optional import ScaledByWidth
from plugformer.registry.contracts.parametrization import Growth, Parametrization
from plugformer.registry.contracts.parts import Block


def parametrization_of(spec: ModelSpec, registry: Registry) -> Parametrization:
    choice = spec.parametrization
    made: Parametrization = registry["parametrization"].find(choice.name).create(choice.options)
    return made


def unset_base(choice: Choice) -> list[str]:
    """A note, if the parametrization has not been told the size to scale from."""
    return [
        f"parametrization={choice.name} has no {key}, so it takes this model's {size} as the base and does not scale "
        f"with it. Set parametrization.{key} to the {size} that the rate was tuned at."
        for key, size in (("base_dim", "width"), ("base_depth", "depth"))
        if choice.options.get(key, 0) is None
    ]


def power_of_dim(module: object) -> float:
    return module.power_of_dim if isinstance(module, ScaledByWidth) else 0.0


def parametrize(model: Model, outline: Outline, registry: Registry) -> Model:
    """At the base size, the model is left exactly as it is."""
    rules = parametrization_of(model.spec, registry)
    scaling = _Scaling(model, rules, Widening(model, model.spec, rules, outline, registry))
    if {scaling.widening.width, scaling.widening.heads, *scaling.depths.values()} == {1}:
        return model
    growth = {name: scaling.growth(name) for name, _ in model.named_parameters()}
    found = (*scaling.logits(growth), *scaling.scores(), *scaling.branches())
    multipliers = {place: factor for place, factor in found if not math.isclose(factor, 1)}
    model.construction = replace(model.construction, weight_growth=growth, multipliers=multipliers)
    for (what, path), factor in multipliers.items():
        module = model.get_submodule(path)
        if what == "branch":
            module.register_forward_hook(Multiplier(factor))
        elif isinstance(module, Attention | LanguageHead):  # their fused kernels take the factor in
            module.parametrized_scale = factor
        else:
            module.register_forward_pre_hook(Multiplier(factor))
    return model


class _Scaling:
    def __init__(self, model: Model, rules: Parametrization, widening: Widening) -> None:
        self.model, self.rules, self.widening = model, rules, widening
        self.depths = {s.name: len(s.layers) / (rules.base_depth or len(s.layers)) for s in model.spec.stacks}

    @cached_property
    def paths(self) -> dict[nn.Module, str]:
        return {module: path for path, module in self.model.named_modules()}

    def growth(self, name: str) -> Growth:
        path, _, leaf = name.rpartition(".")
        owner, parameter = self.model.get_submodule(path), self.model.get_parameter(name)
        role, stack = role_of(name, parameter, owner), name.partition(".")[0]
        sizes = {"width": self.widening.width, "depth": self.depths.get(stack, 1.0) if ".layers." in name else 1.0}
        if isinstance(owner, Drawn) and leaf == "weight":
            role, sizes["std"] = owner.role, self.widening.of(path, _std)
        elif role == "vector":
            return Growth(role, **sizes)
        axes = (1, 0) if role == "filter" else (-1, -2)
        inputs, outputs = (self.widening.of(path, partial(_extent, leaf, axis)) for axis in axes)
        if isinstance(owner, Linear):
            ends_head = stack == "head" and ".layers." not in name and outputs == 1 and inputs != 1
            role = "head" if ends_head else role
        elif role == "embedding":
            return Growth(role, outputs=inputs, **sizes)  # a table is [rows, dim], and reads one row at a time
        elif role == "head":
            role = "hidden"  # a bare parameter has no forward to hook a multiplier on, so scale its rate instead
        return Growth(role, inputs, outputs, **sizes, aspect=parameter.shape[axes[1]] / parameter.shape[axes[0]])

    def logits(self, weight_growth: Mapping[str, Growth]) -> Iterator[tuple[Place, float]]:
        head, width = self.model.head, self.widening.width
        growths = weight_growth.items()
        readouts = {name.rpartition(".")[0]: growth.inputs for name, growth in growths if growth.role == "head"}
        if isinstance(head, LanguageHead):
            tied, inputs = head.output is None, readouts.pop("head.output", width)
        else:
            own_matrix = any(p.ndim > 1 and self.model.vocab_size in p.shape for p in head.parameters())
            tied, inputs = head.predicts_tokens and not (readouts or own_matrix), width
        if tied or isinstance(head, LanguageHead):
            # A table that is multiplied by sqrt(dim) is kept that much smaller, which a tied head must make up for.
            power = max(map(power_of_dim, self.model.embedding.modules())) * tied - power_of_dim(head)
            yield ("logits", "head"), self.rules.logits(inputs) * width**power
        yield from ((("logits", path), self.rules.logits(growth)) for path, growth in readouts.items())

    def scores(self) -> Iterator[tuple[Place, float]]:
        fixed = {
            getattr(wiring, slot)
            for stack, spec in zip(self.model.stacks, self.model.spec.stacks, strict=True)
            for wiring, layer in zip(stack.wirings, spec.layers, strict=True)
            for slot in ("attention", "cross_attention")
            if getattr(layer, slot) is not None and getattr(layer, slot).options.get("scale") is not None
        }
        for module, path in self.paths.items():
            if isinstance(module, Attention) and module.heads is not None:
                growth = self.widening.of(path, _key_width)
                # The default scale, head_dim^-0.5, has already shrunk by sqrt(growth), so undo that.
                yield ("scores", path), self.rules.scores(growth) * (1 if module in fixed else growth**0.5)

    def branches(self) -> Iterator[tuple[Place, float]]:
        for stack, depth in zip(self.model.stacks, self.depths.values(), strict=True):
            ends = (end for layer in stack.layers for end in cast(Block, layer).branch_ends())
            yield from ((("branch", self.paths[end]), self.rules.branch(depth)) for end in ends)


def _extent(leaf: str, axis: int, module: nn.Module) -> float:
    return module.get_parameter(leaf).shape[axis]


def _std(layer: Any) -> float:
    return float(layer.std or 0)


def _key_width(attention: Any) -> float:
    return float(attention.heads.key_width)
