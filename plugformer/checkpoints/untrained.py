"""Refusing to use a model whose overrides have put random weights in its head or its embedding."""

from plugformer.checkpoints.transfer import Transfer
from plugformer.registry.errors import ConfigError


def refuse_untrained_ends(transfer: Transfer | None, source: object) -> None:
    """Its outputs would look valid and mean nothing. A new bias is zero, and so changes none of them."""
    for name in () if transfer is None else transfer.new:
        if name.startswith(("head.", "embedding.")) and not name.endswith(".bias"):
            raise ConfigError(
                f"{source} has no trained {name}, which is needed here. Keep to the task and the head that it was "
                "trained with, or fine-tune with plugformer train."
            )
