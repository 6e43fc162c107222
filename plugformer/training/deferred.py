"""Leaving a language head's projection to the loss, which can then do without the logits of the whole batch."""

from functools import cache, cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from plugformer.components.architectures import Model
from plugformer.components.heads import LanguageHead
from plugformer.components.kernels.cross_entropy import chunked_cross_entropy
from plugformer.components.kernels.matmul import linear
from plugformer.components.kernels.torch_internals import hooked
from plugformer.components.model.network import Output


def deferrable(model: Model) -> bool:
    """Whether the logits are the bundled head's projection and nothing else."""
    plain = type(model).forward is Model.forward and type(model.head) is LanguageHead
    return plain and not hooked(model) and not hooked(model.head)


class Deferred(Output):
    """The output of a pass with `headless=True`. A task that reads `logits` gets them as usual."""

    projection: tuple[Tensor, Tensor, Tensor | None]
    compiled: bool

    @classmethod
    def of(cls, out: Output, head: Any, compiled: bool) -> "Deferred":
        deferred = cls(**vars(out))
        deferred.projection, deferred.compiled = head.projection(out.logits), compiled
        del deferred.logits
        return deferred

    @cached_property
    def logits(self) -> Tensor:  # type: ignore[override]
        return linear(*self.projection)

    @property
    def pending(self) -> bool:
        return "logits" not in vars(self)

    def cross_entropy(self, targets: Tensor, ignored: int, smoothing: float) -> Tensor:
        """Summed over the targets that are not `ignored`."""
        x, weight, bias = self.projection
        x, targets = x.flatten(0, -2), targets.flatten()
        if not x.is_cpu:
            total: Tensor = (_compiled() if self.compiled else _formula)(x, weight, bias, targets, ignored, smoothing)
            return total
        if not (scored := targets != ignored).all():
            x, targets = x[scored], targets[scored]
        return chunked_cross_entropy(x, weight, bias, targets, smoothing)


def _formula(x: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, ignored: int, smoothing: float) -> Tensor:
    logits = F.linear(x, weight, bias).float()
    return F.cross_entropy(logits, targets, ignore_index=ignored, reduction="sum", label_smoothing=smoothing)


@cache
def _compiled() -> Any:
    return torch.compile(_formula)
