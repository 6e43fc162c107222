"""Proof that a model is still what its spec describes, and so that its checkpoint will load as the same function."""

import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from plugformer.components.architectures import Model
from plugformer.components.model.evaluation_mode import evaluating
from plugformer.components.multipliers import hooked_by_user
from plugformer.components.precision import without_autocast
from plugformer.components.seeds import same_noise
from plugformer.components.weights import tensors_of
from plugformer.composition.builder import assemble
from plugformer.registry.catalog import Registry
from plugformer.registry.contracts.optional import claim
from plugformer.registry.errors import CheckpointError, PluginWarning
from plugformer.verify.trial import trial_inputs

ROUNDING = 1e-5
TRAINING_ONLY = ("training", "dropout", "p", "std", "init_gain", "role", "notes")
"""Attributes that do not change what a model computes in evaluation."""
UNSAVED = "The outputs depend on something that is not saved, such as a hook, an attribute or a non-persistent buffer"
ADVICE = (
    "Undo the change or make it permanent (as prune.remove and merging a LoRA do), register it as a part and choose "
    "that by an override, or save the state_dict."
)


def prove(model: Model, registry: Registry) -> None:
    """Refuse a model that would load as another, and warn of what a checkpoint leaves out without harm."""
    if (fault := saving_fault(model, rebuilt := rebuild(model, registry))) is not None:
        raise CheckpointError(f"{fault}, so a checkpoint would load as another model. {ADVICE}")
    if with_hooks := [path or "the model" for path, module in model.named_modules() if hooked_by_user(module)]:
        message = f"The hook on {with_hooks[0]} is not saved. On a trial input, the model is the same without it."
        warnings.warn(message, PluginWarning, stacklevel=3)
    ours, theirs = ([(type(p), _settings(p)) for p in (m.decoding, *m.processors)] for m in (model, rebuilt))
    if ours != theirs:
        message = "The decoding and the processors are saved as the model was built, without the changes since."
        warnings.warn(message, PluginWarning, stacklevel=3)


def rebuild(model: Model, registry: Registry) -> Model:
    """The model as its spec gives it, with no weight drawn."""
    with torch.device("cpu"):
        return assemble(model.spec, registry)


def saving_fault(model: Model, rebuilt: Model) -> str | None:
    """Compare the two part by part, and then, with the model's tensors in both, on a trial input."""
    return next(_structural_faults(model, rebuilt), None) or _behavioural_fault(model, rebuilt)


def _structural_faults(model: Model, rebuilt: Model) -> Iterator[str]:
    ours, theirs = (dict(each.named_modules(remove_duplicate=False)) for each in (model, rebuilt))
    for path in {**theirs, **ours}:
        if path not in ours or path not in theirs or not _same_class(model, path, ours[path], theirs[path]):
            yield f"{path} was changed after the model was built"
    shapes, wanted = ({name: list(t.shape) for name, t in tensors_of(each).items()} for each in (model, rebuilt))
    for name in {**wanted, **shapes}:
        if name not in shapes:
            yield f"{name} was pruned, tied to another weight or removed"
        elif shapes[name] != wanted.get(name):
            yield f"{name} is {shapes[name]}, where the spec gives {wanted.get(name, 'no such tensor')}"
    for path, module in theirs.items():
        # Other parts may keep state in their attributes, such as a count of steps.
        if path and claim(module, "graph_safe", False):
            for key, value in _settings(module).items():
                if (now := getattr(ours[path], key, None)) != value:
                    yield f"{path}.{key} is {now}, where the spec gives {value}"


def _same_class(model: Model, path: str, module: nn.Module, its: nn.Module) -> bool:
    """A subclass passes, as does a class that a notebook has since replaced. The trial input then compares them."""
    return isinstance(module, type(its) | model.construction.classes.get(path, type(its)))


def _settings(part: object) -> dict[str, Any]:
    plain = {key: value for key, value in getattr(part, "__dict__", {}).items() if _is_plain_data(value)}
    return {key: value for key, value in plain.items() if key[0] != "_" and key not in TRAINING_ONLY}


def _is_plain_data(value: Any) -> bool:
    return all(map(_is_plain_data, value)) if isinstance(value, tuple) else isinstance(value, int | float | str | None)


def _behavioural_fault(model: Model, rebuilt: Model) -> str | None:
    if model.device.type == "meta":
        return "The model is on the meta device, and has no weights"
    rebuilt.load_state_dict(model.state_dict(), assign=True)  # no weight is copied
    dtypes = {tensor.dtype for tensor in model.parameters() if tensor.is_floating_point()}
    rebuilt.to(model.device, *(dtypes if len(dtypes) == 1 else ()))
    actual, expected = _outputs(model, rebuilt), _outputs(rebuilt, rebuilt)
    if isinstance(actual, Exception) or isinstance(expected, Exception):
        # An architecture of the user's own may need other arguments, and then both fail alike.
        errors = [each for each in (actual, expected) if isinstance(each, Exception)]
        return None if len(errors) == 2 else f"Of the model and its spec's, one fails on a trial input ({errors[0]})"
    rounding = max(ROUNDING, *(2 * torch.finfo(dtype).eps for dtype in dtypes))
    for ours, theirs in zip(actual, expected, strict=True):
        allowed = rounding * float(theirs.nan_to_num(0, 0, 0).abs().max())
        if ours.shape != theirs.shape or not torch.allclose(ours, theirs, 0, allowed, equal_nan=True):
            return UNSAVED
    return None


def _outputs(model: Model, rebuilt: Model) -> list[Tensor] | Exception:
    devices = [model.device] if model.device.type == "cuda" else []
    try:
        with evaluating(model), same_noise("proof"), torch.random.fork_rng(devices), without_autocast(model.device):
            out = model(**trial_inputs(rebuilt))
        return [out.logits.float(), out.hidden.float()]
    except Exception as error:
        return error
