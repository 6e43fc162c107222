"""Taking a spare model through the motions of training, to find what it would learn and a checkpoint would lose.

There are no gradients, so a backward pass that crashes stays the fault of its own run, and cannot take a sweep down.
"""

import copy
import random
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from plugformer.components.architectures import Model
from plugformer.components.model.output import Output
from plugformer.composition.holding import Holder
from plugformer.registry.catalog import Registry
from plugformer.registry.errors import ConfigError
from plugformer.training.counts import Counters
from plugformer.training.devices.parallel import Ranks
from plugformer.verify import tolerances
from plugformer.verify.differences import is_close
from plugformer.verify.leaks import perturb_weights
from plugformer.verify.round_trip import rebuild, saving_fault
from plugformer.verify.trial import seeded, trial_inputs

STEPS = 3
GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)


@torch.no_grad()
def lost_state(model: Model, registry: Registry, holder: Holder) -> str | None:
    """What a checkpoint of the trained model would lack, in words, or None. This spoils the model.

    `holder` is a new one of the kind that the model was built with.
    """
    if (name := next(_stray_weights(model), None)) is not None:
        return f"{name} asks for a gradient and is not among the model's parameters, so it is neither trained nor saved"
    try:
        _rehearse(model)
    except ConfigError:
        raise
    except Exception:  # it needs other arguments or another device, or has a fault that its first step will show
        return None
    rebuilt = rebuild(model, registry, holder)
    if fault := saving_fault(model, rebuilt):
        return f"{fault}, so its checkpoint would load as another model"
    if not _trains_alike(model, rebuilt):
        return "In training, the outputs depend on something that is not saved, so a resumed run would go another way"
    return None


def _rehearse(model: Model) -> None:
    """Passes in training mode, each followed by `after_update`. Noise stands in for the optimizer."""
    counters = Counters(model, model.device)
    for step in range(STEPS):
        counters.add(_training_pass(model, step).counts)
        with seeded(model.device, "rehearsed update", step):
            perturb_weights(model, 0.1)
            counters.deliver(Ranks())


def _training_pass(model: Model, step: int) -> Output:
    inputs = trial_inputs(model)
    if model.head.predicts_tokens and model.takes_targets and not inputs["inputs"].is_floating_point():
        inputs["targets"] = inputs["inputs"].roll(1, 1)
    with seeded(model.device, "rehearsed pass", step):
        out: Output = model.train()(**inputs)
    return out


def _stray_weights(model: Model) -> Iterator[str]:
    """The attributes that hold an unsaved tensor which asks for a gradient, alone or in a list or a dictionary."""
    saved = {tensor.untyped_storage().data_ptr() for tensor in model.state_dict().values()}  # a view counts too
    for path, module in model.named_modules():
        for name, value in vars(module).items():
            held = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
            if any(weight.untyped_storage().data_ptr() not in saved for each in held for weight in _weights_of(each)):
                yield f"{path}.{name}"


def _weights_of(value: object) -> Iterator[Tensor]:
    """The leaves that its gradient goes to. `0.1 * nn.Parameter(...)` is a plain tensor with such a leaf behind it."""
    if not (isinstance(value, Tensor) and value.requires_grad):
        return
    if value.is_leaf:
        yield value
    waiting, seen = [value.grad_fn], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable


def _trains_alike(model: Model, rebuilt: Model) -> bool:
    """A part with a random generator of its own passes, since it loses only its place in a stream of noise."""
    if any(map(_holds_generator, model.modules())):
        return True
    # The two share their tensors, which a training pass may change.
    saved = copy.deepcopy(model.state_dict())  # which copies a tied tensor once
    actual = _training_results(model)
    rebuilt.load_state_dict(saved)
    pairs = zip(actual, _training_results(rebuilt), strict=False)
    return all(is_close(ours, theirs, tolerances.round_trip(torch.float32), equal_nan=True) for ours, theirs in pairs)


def _training_results(model: Model) -> list[Tensor]:
    out = _training_pass(model, STEPS)
    return [tensor for tensor in (out.hidden, out.logits, out.loss, out.aux_loss) if tensor is not None]


def _holds_generator(module: nn.Module) -> bool:
    return any(isinstance(value, GENERATORS) for value in vars(module).values())
