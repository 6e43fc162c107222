"""Next-token prediction."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from plugformer.components.seeds import derive
from plugformer.registry.contracts.tokenizer import Tokenizer
from plugformer.registry.contracts.training import Batch, Data, Forward, Loss, Task, TextData
from plugformer.registry.errors import ConfigError, InputError
from plugformer.tasks.tokens import check_fits, token_loss


class LanguageModelling(Task):
    """Predict each next token of running text.

    Training draws windows at random offsets. Validation scores every token but the first once, in consecutive
    windows of the training length.
    """

    default_data = "pydoc"
    tokenizer: Tokenizer

    def __init__(self, data: Data, tokenizer: Tokenizer, length: int) -> None:
        if not isinstance(data, TextData):
            raise ConfigError("task=lm reads running text. Use data=text data.path=FILE.")
        training, held_out = data.texts()
        if not tokenizer.restored:
            tokenizer.fit([training], [held_out])
        self.tokenizer, self.length = tokenizer, length
        self.training, self.held_out = (
            torch.tensor(tokenizer.encode(t), dtype=torch.int32) for t in (training, held_out)
        )
        if len(self.training) <= length or len(self.held_out) < 2:
            raise InputError(
                f"The data gives {len(self.training)} training and {len(self.held_out)} validation tokens, and "
                f"train.length={length} needs at least {length + 1} and 2. Use more text or a smaller train.length."
            )
        self.scored_bytes = len(held_out.encode()) - len(tokenizer.decode(self.held_out[:1].tolist()).encode())

    def model_settings(self) -> dict[str, Any]:
        return {"vocab_size": self.tokenizer.vocab_size}

    def check(self, model: Any) -> None:
        architecture = f"architecture={model.spec.architecture.name}"
        if not model.causal:
            raise ConfigError(
                f"{architecture} can see the future, so under task=lm it would copy each next token and the loss "
                "would mean nothing. Use architecture=decoder_only."
            )
        if model.reads_source:
            raise ConfigError(f"{architecture} needs a source, and task=lm has none. Use task=reverse.")
        check_fits(model, self.length, f"train.length={self.length}")

    def batch(self, seed: int, step: int, size: int) -> Batch:
        generator = torch.Generator().manual_seed(derive(seed, "data", step))
        starts = torch.randint(len(self.training) - self.length, (size, 1), generator=generator)
        return _shifted(self.training[starts + torch.arange(self.length + 1)])

    def validation(self, size: int) -> Iterator[Batch]:
        whole = (len(self.held_out) - 1) // self.length
        if whole:
            yield from map(_shifted, self.held_out.unfold(0, self.length + 1, self.length).split(size))
        if len(rest := self.held_out[whole * self.length :]) > 1:
            yield _shifted(rest[None])

    def loss(self, model: Forward, batch: Batch) -> Loss:
        return token_loss(model(batch["inputs"]), batch)

    def metrics(self, model: Any, val_loss: float) -> dict[str, float]:
        return {"bits_per_byte": val_loss * (len(self.held_out) - 1) / max(1, self.scored_bytes) / math.log(2)}


def _shifted(windows: Tensor) -> Batch:
    targets = windows[:, 1:].long()
    return {"inputs": windows[:, :-1].long(), "targets": targets, "count": torch.tensor(targets.numel())}
