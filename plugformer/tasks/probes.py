"""Synthetic tasks that probe a decoder's memory and state tracking. They need no files, and fill `train.length`."""

import copy
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor

from plugformer.components.seeds import derive
from plugformer.registry.contracts.parts import IGNORED
from plugformer.registry.contracts.training import Batch, Forward, Loss, MetricIdentity, Task
from plugformer.registry.errors import ConfigError
from plugformer.registry.limits import MOST_DRAWN_TOKENS, refuse_above
from plugformer.registry.options import Count
from plugformer.tasks.checks import check_decoder, check_token_model
from plugformer.tasks.loss import for_head, token_loss

BLANK = 0


class Probe(Task):
    """Rows are drawn afresh at each step. `accuracy` is over the answers in `examples` fixed validation rows."""

    metric_names = {"accuracy": "higher", "val_loss": "lower"}
    decodes = False
    name: ClassVar[str]

    def __init__(self, length: int, shortest: int, vocab_size: int, examples: int) -> None:
        self.shortest, self.vocab_size, self.examples = shortest, vocab_size, examples
        self.length = self._checked_length(length)

    @abstractmethod
    def draw(self, generator: torch.Generator, size: int) -> tuple[Tensor, Tensor]:
        """Inputs and targets, each [size, length]."""

    def model_settings(self) -> dict[str, Any]:
        return {"vocab_size": self.vocab_size}

    def check(self, model: Any) -> None:
        check_decoder(model, self.name)
        check_token_model(model, self.length, f"train.length={self.length}")

    def batch(self, seed: int, step: int, size: int) -> Batch:
        inputs, targets = self.draw(torch.Generator().manual_seed(derive(seed, "data", step)), size)
        return {"inputs": inputs, "targets": targets}

    def validation(self, size: int) -> Iterator[Batch]:
        inputs, targets = self.draw(torch.Generator().manual_seed(derive("validation")), self.examples)
        return ({"inputs": x, "targets": y} for x, y in zip(inputs.split(size), targets.split(size), strict=True))

    def loss(self, model: Forward, batch: Batch) -> Loss:
        out = model(batch["inputs"], **for_head(model, batch["targets"], score="accuracy"))
        return token_loss(out, batch, accuracy=True)

    def metric_identity(self, metric: str) -> MetricIdentity:
        return MetricIdentity(metric, f"rows of {self.length}")

    def at_length(self, length: int) -> Task:
        other = copy.copy(self)
        other.length = self._checked_length(length)
        return other

    def _checked_length(self, length: int) -> int:
        if length < self.shortest:
            raise ConfigError(f"train.length={length}: task={self.name} needs a length of at least {self.shortest}.")
        refuse_above(MOST_DRAWN_TOKENS, self.examples * length, f"task.examples={self.examples} x {length:,} tokens")
        return length


class Copy(Probe):
    """Synthetic copying: repeat a random string of `symbols`, which fills half the row, after a blank."""

    graph_safe = prefetch_safe = True
    name = "copy"

    def __init__(self, length: int, *, symbols: Count = 20, examples: Count = 500) -> None:
        super().__init__(length, 2, 1 + symbols, examples)

    def draw(self, generator: torch.Generator, size: int) -> tuple[Tensor, Tensor]:
        string = torch.randint(1, self.vocab_size, (size, self.length // 2), generator=generator)
        row = torch.cat([string, torch.full((size, 1 + self.length % 2), BLANK), string], 1)
        targets = row[:, 1:].clone()
        targets[:, : -string.shape[1]] = IGNORED
        return row[:, :-1], targets


class Recall(Probe):
    """Multi-query associative recall (MQAR): give the value that followed each key (Arora et al. 2023).

    A row opens with `pairs` distinct keys, each followed by its value. Each key then comes once more, at a random
    place among blanks, and the model must answer with its value. Keys and values each come from `symbols` tokens.
    """

    graph_safe = prefetch_safe = True
    name = "recall"

    def __init__(self, length: int, *, pairs: Count = 8, symbols: Count = 32, examples: Count = 500) -> None:
        if pairs > symbols:
            raise ConfigError(f"task.pairs={pairs} needs as many distinct keys, but task.symbols={symbols}. Raise it.")
        refuse_above(MOST_DRAWN_TOKENS, examples * symbols, f"task.examples={examples} x task.symbols={symbols}")
        super().__init__(length, 3 * pairs, 1 + 2 * symbols, examples)
        self.pairs, self.symbols = pairs, symbols

    def draw(self, generator: torch.Generator, size: int) -> tuple[Tensor, Tensor]:
        def distinct(among: int) -> Tensor:
            return torch.rand(size, among, generator=generator).argsort(1)[:, : self.pairs]

        opening = 2 * self.pairs
        keys, places = 1 + distinct(self.symbols), opening + distinct(self.length - opening)
        values = 1 + self.symbols + torch.randint(self.symbols, keys.shape, generator=generator)
        inputs = torch.full((size, self.length), BLANK).scatter(1, places, keys)
        inputs[:, :opening] = torch.stack([keys, values], 2).flatten(1)
        return inputs, torch.full_like(inputs, IGNORED).scatter(1, places, values)


class Parity(Probe):
    """State tracking: after each random bit, give the parity of the bits so far (Grazzi et al. 2024).

    Chance accuracy is 0.5.
    """

    graph_safe = prefetch_safe = True
    name = "parity"

    def __init__(self, length: int, *, examples: Count = 500) -> None:
        super().__init__(length, 1, 2, examples)

    def draw(self, generator: torch.Generator, size: int) -> tuple[Tensor, Tensor]:
        bits = torch.randint(2, (size, self.length), generator=generator)
        return bits, bits.cumsum(1) % 2
