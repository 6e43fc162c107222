"""Comparing the FLOPs that a model's parts declare with those that PyTorch counts in a pass."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch.utils.flop_counter import FlopCounterMode

from plugformer.analysis.costs import dense_flops
from plugformer.blueprint import Blueprint
from plugformer.components.architectures import Model
from plugformer.composition.spec import Choice, ModelSpec
from plugformer.registry.contracts.optional import ExtraFlops, OwnFlops
from plugformer.registry.errors import ConfigError
from plugformer.verify import tolerances
from plugformer.verify.trial import trial_inputs, trial_pass

LONGEST = 256
ADVICE = "A part declares its own count with `extra_flops` or `forward_flops`."


def doubts_about_flops(blueprint: Blueprint, length: int) -> Iterator[str]:
    """Refuses a count that PyTorch's contradicts. Yields a note for a mixer that may do more than matmuls."""
    model = Blueprint(_on_reference(blueprint.spec), blueprint.registry).stand_in()
    yield from dict.fromkeys(_undeclared(model))
    inputs = trial_inputs(model, 1, min(length, LONGEST))
    try:
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None), FlopCounterMode(display=False) as counter:
            tokens = trial_pass(model, inputs).hidden.shape[1]
    except Exception as error:
        raise ConfigError(f"its FLOPs could not be measured, and the result rests on them: {error}") from error
    measured, declared = counter.get_total_flops() / tokens, dense_flops(model, tokens)
    may_exceed = any(isinstance(module, ExtraFlops | OwnFlops) for module in model.modules())  # by work besides matmuls
    if (measured - declared if may_exceed else abs(measured - declared)) > tolerances.FLOPS * declared:
        raise ConfigError(
            f"torch.utils.flop_counter measures {measured:,.0f} FLOPs per token at a length of {tokens}, where the "
            f"parts' own counts give {declared:,.0f}, and the result rests on them. {ADVICE}"
        )


def _undeclared(model: Model) -> Iterator[str]:
    for stack, spec in zip(model.stacks, model.spec.stacks, strict=True):
        for wiring, layer in zip(stack.wirings, spec.layers, strict=True):
            if wiring.attention.heads is None and not isinstance(wiring.attention, ExtraFlops | OwnFlops):
                yield f"attention={layer.attention.name} declares no FLOPs, so only its matmuls are counted. {ADVICE}"


def _on_reference(spec: ModelSpec) -> ModelSpec:
    """The spec with `backend=reference`, which skips no pair of tokens and uses matmuls that PyTorch counts."""
    backend = Choice("reference")
    stacks = (
        replace(s, own=replace(s.own, backend=backend), layers=tuple(replace(x, backend=backend) for x in s.layers))
        for s in spec.stacks
    )
    return replace(spec, stacks=tuple(stacks))
