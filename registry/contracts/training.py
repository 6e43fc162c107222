"""Contracts for what a run is made of: data, task, optimizer and schedule."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from plugformer.registry.contracts.tokenizer import Tokenizer

Batch = dict[str, Tensor]
Forward = Callable[..., Any]


class Data:
    """A source of examples. Each task says which sort it reads."""


class TextData(Data, ABC):
    @abstractmethod
    def texts(self) -> tuple[str, str]:
        """The training text and the validation text."""


@dataclass(frozen=True)
class Loss:
    total: Tensor
    """Summed over the batch's targets, in nats."""
    count: int
    """The number of targets."""
    auxiliary: Tensor | None = None


class Task(ABC):
    """What a model is trained to do. Batches depend on the seed and the step alone, so that runs repeat."""

    default_data: ClassVar[str | None] = None
    """The `data` it reads when none is chosen; None for a task that generates its own."""
    tokenizer: Tokenizer | None = None
    """The fitted tokenizer, which is saved with the model."""

    @abstractmethod
    def model_settings(self) -> dict[str, Any]:
        """What the task decides about a new model, such as `vocab_size`."""

    @abstractmethod
    def check(self, model: Any) -> None:
        """Raise ConfigError if this model cannot honestly do the task."""

    @abstractmethod
    def batch(self, seed: int, step: int, size: int) -> Batch: ...

    @abstractmethod
    def validation(self, size: int) -> Iterator[Batch]:
        """The whole validation split."""

    @abstractmethod
    def loss(self, model: Forward, batch: Batch) -> Loss:
        """`model` is the model's forward pass, which may be compiled."""

    def metrics(self, model: Any, val_loss: float) -> dict[str, float]:
        """Figures to report beside `val_loss`."""
        return {}


@dataclass(frozen=True)
class Parameters:
    """A model's trainable parameters, sorted by role and shape."""

    hidden: list[nn.Parameter]
    """The matrices inside blocks."""
    outer: list[nn.Parameter]
    """Embeddings, heads and anything else with two or more axes."""
    vectors: list[nn.Parameter]
    """Gains and biases, which are never decayed."""


class Optimizer(ABC):
    default_lr: ClassVar[float]
    """The peak rate when `train.lr` is not given."""

    @abstractmethod
    def create(self, parameters: Parameters, lr: float) -> list[torch.optim.Optimizer]:
        """PyTorch optimizers that between them update every parameter once."""


class Schedule(ABC):
    @abstractmethod
    def factor(self, step: int, steps: int, warmup: int) -> float:
        """The multiple of the peak rate at `step`, counted from 0, once the `warmup` steps are over."""
