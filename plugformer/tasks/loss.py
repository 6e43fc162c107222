"""The cross-entropy loss of the tasks that predict tokens or classes."""

from typing import Any

import torch
from torch import Tensor

from plugformer.components.model.output import Output
from plugformer.registry.contracts.parts import IGNORED, cross_entropy
from plugformer.registry.contracts.training import Batch, Forward, Loss, TakesTargets


def for_head(model: Forward, targets: Tensor, smoothing: float = 0.0) -> dict[str, Any]:
    """The arguments that make the model return its head's `loss` in place of logits, which can save memory.

    There are none in validation, or where an architecture, a hook or a wrapper might read or change the logits.
    """
    wanted = torch.is_grad_enabled() and isinstance(model, TakesTargets) and model.takes_targets
    return {"targets": targets, "smoothing": smoothing} if wanted else {}


def token_loss(out: Output, batch: Batch, *, accuracy: bool = False, smoothing: float = 0.0) -> Loss:
    """The head's loss, if the pass was given `for_head`'s arguments, or else the cross-entropy of the logits.

    The batch's `targets` have the shape of the logits without their last axis. Label `smoothing` applies in
    training alone, and `accuracy` is counted in validation alone.
    """
    targets = batch["targets"].flatten()
    count = (targets != IGNORED).sum()
    if out.loss is not None:
        return Loss(out.loss, count, out.aux_loss)
    training = out.logits.requires_grad
    sums = {"accuracy": (out.logits.argmax(-1).flatten() == targets).sum()} if accuracy and not training else {}
    return Loss(cross_entropy(out.logits, targets, smoothing if training else 0.0), count, out.aux_loss, sums)
