"""Next-token prediction."""

import copy
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from plugformer.components.seeds import derive
from plugformer.registry.contracts.tokenizer import Tokenizer
from plugformer.registry.contracts.training import Batch, Data, Forward, Loss, Task, TextData
from plugformer.registry.errors import ConfigError, InputError
from plugformer.tasks.tokens import check_decoder, check_fits, token_loss


class LanguageModelling(Task):
    """Predict each next token of running text.

    Training draws windows at random offsets. Validation scores every token but the first once, in consecutive
    windows of the training length.
    """

    default_data = "pydoc"
    metric_names = {"val_loss": "lower", "bits_per_byte": "lower", "perplexity": "lower"}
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
        check_decoder(model, "lm")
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

    def at_length(self, length: int) -> Task:
        if length >= len(self.held_out):
            raise ConfigError(
                f"The validation split has {len(self.held_out)} tokens, too few for a length of {length}."
            )
        other = copy.copy(self)
        other.length = length
        return other

    def metrics(self, model: Any, val_loss: float) -> dict[str, float]:
        bits = val_loss * (len(self.held_out) - 1) / math.log(2)
        return {"bits_per_byte": bits / max(1, self.scored_bytes), "perplexity": math.exp(min(val_loss, 700))}


def _shifted(windows: Tensor) -> Batch:
    return {"inputs": windows[:, :-1].long(), "targets": windows[:, 1:].long()}
