"""What the tasks that predict tokens have in common."""

import torch.nn.functional as F

from plugformer.components.skeleton.model import Model, Output
from plugformer.components.skeleton.stack import too_long
from plugformer.registry.contracts.training import Batch, Loss
from plugformer.registry.errors import ConfigError

IGNORED = -100
"""The target of a position that is not scored."""


def token_loss(out: Output, batch: Batch) -> Loss:
    """Cross-entropy against `targets`. The batch carries its `count`, which stays on the host."""
    logits, targets = out.logits.flatten(0, 1).float(), batch["targets"].flatten()
    return Loss(
        F.cross_entropy(logits, targets, ignore_index=IGNORED, reduction="sum"), int(batch["count"]), out.aux_loss
    )


def check_fits(model: Model, length: int, cause: str) -> None:
    """Refuse a head that gives no tokens, and sequences of `length` that learned positions cannot hold."""
    if not model.head.predicts_tokens:
        raise ConfigError(f"head={model.spec.head.name} gives no logits over tokens. Use head=lm.")
    for stack in model.stacks:
        if stack.limit is not None and length > stack.limit:
            raise ConfigError(f"{cause}: {too_long(length, stack.limit)}")
