"""Finding out whether a plugin's part defeats the multipliers that a parametrization has put around it."""

from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn

from plugformer.components.architectures import Model
from plugformer.components.heads import LanguageHead
from plugformer.components.model.evaluation_mode import evaluating
from plugformer.components.seeds import same_noise
from plugformer.registry.catalog import Registry
from plugformer.registry.errors import ConfigError
from plugformer.verify.trial import trial_inputs

Calls = dict[str, tuple[tuple[Any, ...], Any]]
"""The inputs and the output of each module that was called, by its path."""


def refuse_lost_multipliers(model: Model, registry: Registry) -> None:
    with evaluating(model), same_noise("multipliers"):
        inputs = trial_inputs(model)
        try:
            calls = in_loss = _calls(model, inputs)
            if model.takes_targets and model.head.predicts_tokens and not inputs["inputs"].is_floating_point():
                in_loss = _calls(model, inputs | {"targets": inputs["inputs"]})
        except Exception:  # it needs other arguments, another device, or has a fault that its first use will show
            return
    modules = dict(model.named_modules())
    norms = (nn.LayerNorm, nn.RMSNorm, *(entry.cls for entry in registry["norm"].values()))
    normed = {id(given[0]) for path, (given, _) in calls.items() if given and isinstance(modules[path], norms)}
    name = f"parametrization={model.spec.parametrization.name}"
    for what, path in model.construction.multipliers:
        if what == "branch" and (path not in calls or id(calls[path][1]) in normed):
            fault = "a norm follows it, and would undo that" if path in calls else "its block never calls it"
            raise ConfigError(
                f"{name} scales the output of {path}, but {fault}. Give the block a branch_ends() that lists the "
                "modules whose outputs it adds to the residual stream."
            )
        hooked = not isinstance(modules[path], LanguageHead)  # which applies its own
        if what == "logits" and hooked and path in calls and path not in in_loss:
            raise ConfigError(
                f"{name} scales the input of {path}, which head={model.spec.head.name} does not call in its loss. "
                "Call it there, or subclass plugformer.LanguageHead, whose loss has the multiplier in it."
            )


def _calls(model: Model, inputs: dict[str, Tensor]) -> Calls:
    calls: Calls = {}

    def note(path: str, module: nn.Module, given: tuple[Any, ...], output: Any) -> None:
        calls[path] = given, output

    with ExitStack() as stack:
        for path, module in model.named_modules():
            if path and ".positionals" not in path and ".modifiers" not in path:
                stack.enter_context(module.register_forward_hook(partial(note, path)))
        model(**inputs)
    return calls
