"""What the tasks that predict tokens have in common."""

import torch.nn.functional as F

from plugformer.components.skeleton.model import Model, Output
from plugformer.components.skeleton.stack import too_long
from plugformer.registry.contracts.training import Batch, Loss
from plugformer.registry.errors import ConfigError

IGNORED = -100
"""The target of a position that is not scored."""


def token_loss(out: Output, batch: Batch, *, accuracy: bool = False) -> Loss:
    """Cross-entropy in nats against `targets`, which has the shape of the logits without their last axis."""
    logits, targets = out.logits.flatten(0, -2).float(), batch["targets"].flatten()
    total = F.cross_entropy(logits, targets, ignore_index=IGNORED, reduction="sum")
    sums = {"accuracy": (logits.argmax(-1) == targets).sum()} if accuracy and not logits.requires_grad else {}
    return Loss(total, (targets != IGNORED).sum(), out.aux_loss, sums)


def check_decoder(model: Model, task: str) -> None:
    """Refuse a model that cannot be trusted to predict its own next input."""
    architecture = f"architecture={model.spec.architecture.name}"
    if not model.causal:
        raise ConfigError(
            f"{architecture} can see the future, so under task={task} it would copy each next token and the loss "
            "would mean nothing. Use architecture=decoder_only."
        )
    if model.reads_source:
        raise ConfigError(f"{architecture} needs a source, and task={task} has none. Use architecture=decoder_only.")


def check_fits(model: Model, length: int, cause: str) -> None:
    """Refuse a head that gives no tokens, and sequences of `length` that learned positions cannot hold."""
    if not model.head.predicts_tokens:
        raise ConfigError(f"head={model.spec.head.name} gives no logits over tokens. Use head=lm.")
    for stack in model.stacks:
        if stack.limit is not None and length > stack.limit:
            raise ConfigError(f"{cause}: {too_long(length, stack.limit)}")
