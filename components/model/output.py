"""What a forward pass returns."""

import json
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from plugformer.components.model.forward_pass import Counts
from plugformer.components.torch_internals import register_container
from plugformer.registry.contracts.optional import Tensors

TENSORS = ("logits", "hidden", "aux_loss", "loss", "correct", "attention_weights", "captured")


@dataclass
class Output:
    logits: Tensor
    """None in a pass with `targets`, where the head need not form them."""
    hidden: Tensor
    """[batch, length, dim], as the head receives it."""
    aux_loss: Tensor | None
    """The sum of the layers' auxiliary losses, if they have any."""
    kernels: dict[str, str]
    """The kernel that ran, by each attention's path."""
    attention_weights: Tensors
    """[batch, heads, queries, keys] by the same paths, when they were asked for."""
    loss: Tensor | None = None
    """The head's loss, summed over the targets, in a pass that was given them."""
    counts: Counts = field(default_factory=list)
    """What parts counted, for their `after_update`."""
    correct: Tensor | None = None
    """How many targets have the largest logit, in a pass with `score="accuracy"`."""
    captured: dict[str, Any] = field(default_factory=dict)
    """The output of each module that `capture` matched, by its name."""


def _flatten(out: Output) -> tuple[list[Any], Any]:
    """Pytree leaves and context. Without counts, the context is a string, so that `torch.export` can store it."""
    present = {name: value for name in TENSORS if (value := getattr(out, name)) is not None}
    rest = json.dumps([list(present), out.kernels])
    owners = tuple(owner for owner, _ in out.counts)
    leaves = [*present.values(), *(counts for _, counts in out.counts)]
    context = (rest, owners) if owners else rest
    return leaves, context


def _unflatten(values: Any, context: Any) -> Output:
    rest, owners = (context, ()) if isinstance(context, str) else context
    values = list(values)
    names, kernels = json.loads(rest)
    fields: dict[str, Any] = dict.fromkeys(TENSORS) | dict(zip(names, values, strict=False))
    return Output(**fields, kernels=kernels, counts=list(zip(owners, values[len(names) :], strict=True)))


register_container(Output, _flatten, _unflatten)
