"""Finding out whether a plugin's part defeats the multipliers that a parametrization has put around it."""

from torch import Tensor, nn

from plugformer.components.architectures import Model
from plugformer.components.heads import LanguageHead
from plugformer.registry.catalog import Registry
from plugformer.registry.errors import ConfigError
from plugformer.verify.observing import Call, recorded_calls
from plugformer.verify.trial import trial_inputs, trial_pass


def refuse_lost_multipliers(model: Model, registry: Registry) -> None:
    """A multiplier is a hook on a module. It is lost if that module is never called, or if a norm follows it."""
    inputs = trial_inputs(model)
    try:
        calls = calls_in_loss = _last_calls(model, inputs)
        if model.takes_targets and model.head.predicts_tokens and not inputs["inputs"].is_floating_point():
            calls_in_loss = _last_calls(model, inputs | {"targets": inputs["inputs"]})
    except Exception:  # it needs other arguments, another device, or has a fault that its first use will show
        return
    modules = dict(model.named_modules())
    norms = (nn.LayerNorm, nn.RMSNorm, *(entry.cls for entry in registry["norm"].values()))
    normed = {id(call.inputs[0]) for call in calls.values() if call.inputs and isinstance(modules[call.path], norms)}
    name = f"parametrization={model.spec.parametrization.name}"
    for what, path in model.construction.multipliers:
        if what == "branch" and (path not in calls or id(calls[path].output) in normed):
            fault = "a norm follows it, and would undo that" if path in calls else "its block never calls it"
            raise ConfigError(
                f"{name} scales the output of {path}, but {fault}. Give the block a branch_ends() that lists the "
                "modules whose outputs it adds to the residual stream."
            )
        hooked = not isinstance(modules[path], LanguageHead)  # a LanguageHead applies the multiplier itself
        if what == "logits" and hooked and path in calls and path not in calls_in_loss:
            raise ConfigError(
                f"{name} scales the input of {path}, which head={model.spec.head.name} does not call in its loss. "
                "Call it there, or subclass plugformer.LanguageHead, whose loss has the multiplier in it."
            )


def _last_calls(model: Model, inputs: dict[str, Tensor]) -> dict[str, Call]:
    """The last call of each module in a trial pass, by its path."""
    modules = {
        path: module
        for path, module in model.named_modules()
        if path and ".positionals" not in path and ".modifiers" not in path
    }
    with recorded_calls(modules) as calls:
        trial_pass(model, inputs)
    return {call.path: call for call in calls}
