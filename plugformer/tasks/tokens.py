"""What the tasks that predict tokens have in common."""

from typing import Any

import torch
from torch import Tensor

from plugformer.components.architectures import Model
from plugformer.components.model.output import Output
from plugformer.components.model.stack import too_long
from plugformer.registry.contracts.parts import IGNORED, cross_entropy
from plugformer.registry.contracts.training import Batch, Forward, Loss, TakesTargets
from plugformer.registry.errors import ConfigError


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


def check_decoder(model: Model, task: str) -> None:
    """Refuse a model that cannot be trusted to predict its own next input."""
    architecture = f"architecture={model.spec.architecture.name}"
    if not model.causal:
        raise ConfigError(
            f"{architecture} can see the future, so under task={task} it would copy each next token and the loss "
            "would mean nothing. Use architecture=decoder_only."
        )
    if model.reads_source:
        raise ConfigError(
            f"{architecture} needs a source, and task={task} has none. "
            "Use architecture=decoder_only, or task=seq2seq or task=reverse."
        )


def check_translator(model: Model, task: str) -> None:
    if not (model.reads_source and model.causal):
        raise ConfigError(
            f"task={task} maps a source to a target, which architecture={model.spec.architecture.name} cannot. "
            "Use architecture=encoder_decoder."
        )


def check_one_stack(model: Model, task: str) -> None:
    if model.reads_source:
        raise ConfigError(
            f"architecture={model.spec.architecture.name} needs a source and a target, and task={task} has one "
            "input. Use architecture=encoder_only."
        )


def check_fits(model: Model, length: int, cause: str) -> None:
    """Refuse a head that gives no tokens, and whatever `check_reads` does."""
    if not model.head.predicts_tokens:
        raise ConfigError(f"head={model.spec.head.name} gives no logits over tokens. Use head=lm.")
    check_reads(model, length, cause)


def check_reads(model: Model, length: int, cause: str) -> None:
    """Refuse a model that cannot read `length` tokens."""
    if model.embedding.image_format is not None:
        raise ConfigError(
            f"embedding={model.spec.embedding.name} reads images, and this task has tokens. Use task=image."
        )
    check_positions(model, length, cause)


def check_positions(model: Model, length: int, cause: str) -> None:
    for stack in model.stacks:
        if stack.limit is not None and length > stack.limit:
            raise ConfigError(f"{cause}: {too_long(length, stack.limit)}")
