"""What a forward pass returns."""

import json
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from plugformer.components.kernels.torch_internals import register_container
from plugformer.components.model.forward_pass import Counts
from plugformer.registry.contracts.optional import Tensors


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


def _flatten(out: Output) -> tuple[list[Any], str]:
    """`counts` are for the trainer alone, and are left out."""
    fields = {name: getattr(out, name) for name in ("logits", "hidden", "aux_loss", "loss", "attention_weights")}
    present = {name: value for name, value in fields.items() if value is not None}
    return list(present.values()), json.dumps([list(present), out.kernels])


def _unflatten(values: Any, rest: str) -> Output:
    names, kernels = json.loads(rest)
    fields: dict[str, Any] = {"logits": None, "aux_loss": None, **dict(zip(names, values, strict=True))}
    return Output(**fields, kernels=kernels)


register_container(Output, _flatten, _unflatten)
