"""Weight initialisation: drawing a model's initial weights by its `init`, scaled by its parametrization."""

import math
from collections.abc import Callable
from functools import cache

import torch
from torch import nn

from plugformer.components.architectures import Model
from plugformer.components.seeds import stream
from plugformer.components.weights import GroupedLinear, InitialisedLayer, Table
from plugformer.composition.holding import WHOLE, Holder
from plugformer.composition.parametrize import parametrization_of, power_of_dim
from plugformer.composition.spec import ModelSpec
from plugformer.registry.catalog import Registry
from plugformer.registry.contracts.parametrization import Growth
from plugformer.registry.contracts.parts import Init, Role

SAMPLES = 2**16
"""Weights that are drawn to measure an init's standard deviation, which is then known to about 0.3%."""


def initialise(
    model: Model, registry: Registry, seed: int, only: set[str] | None = None, holder: Holder = WHOLE
) -> Model:
    """Draw each weight (or those named in `only`) from the seed and its own path, whatever else the model holds."""
    spec: ModelSpec = model.spec
    depths = {stack.name: len(stack.layers) for stack in spec.stacks}
    entry, rules = registry["init"].find(spec.init.name), parametrization_of(spec, registry)

    def init_at(dim: int, depth: int) -> Init:
        init: Init = entry.create(spec.init.options, dim=dim, depth=depth)
        return init

    std_at = cache(lambda dim, depth, shape, role: _measured_std(init_at(dim, depth), shape, role))
    for path, module in model.named_modules():
        if isinstance(module, InitialisedLayer) and (only is None or f"{path}.weight" in only):
            depth = depths.get(path.split(".")[0], 1)
            init = init_at(spec.dim, depth)
            gain = 1.0 if isinstance(module, Table) else module.init_gain
            if (growth := model.construction.weight_growth.get(f"{path}.weight")) is not None:
                gain *= rules.initial_std(growth) * growth.width ** -power_of_dim(module)
                gain *= _std_ratio_to_base(module, growth, spec.dim, depth, std_at)
            with stream(seed, "weights", path), torch.no_grad(), holder.writing(module.weight):
                if module.std is not None:
                    module.weight.normal_(std=module.std)
                elif isinstance(module, GroupedLinear):
                    for matrix in module.weight.detach():
                        init.fill(matrix, module.role)
                else:
                    init.fill(module.weight, module.role)
                if gain != 1:
                    module.weight.mul_(gain)
    return model


def _std_ratio_to_base(
    module: InitialisedLayer, growth: Growth, dim: int, depth: int, std_at: Callable[..., float]
) -> float:
    """The weight's initial std in the base model, over that in this one. Both are measured, to suit any `init`."""
    if module.std is not None:
        return 1 / growth.std if module.std else 1.0
    rows, columns = module.weight.shape[-2:]
    grown = (growth.inputs, growth.outputs) if isinstance(module, nn.Embedding) else (growth.outputs, growth.inputs)
    base = tuple(max(1, round(size / factor)) for size, factor in zip((rows, columns), grown, strict=True))
    here = std_at(dim, depth, (rows, columns), module.role)
    return std_at(round(dim / growth.width), round(depth / growth.depth), base, module.role) / here if here else 1.0


def _measured_std(init: Init, shape: tuple[int, int], role: Role) -> float:
    weights = torch.empty(math.ceil(SAMPLES / math.prod(shape)), *shape, device="cpu")
    with stream("spread"):
        for matrix in weights:
            init.fill(matrix, role)
    return float(weights.square().mean().sqrt())
