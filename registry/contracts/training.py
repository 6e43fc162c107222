"""Contracts for what a run is made of: task, optimizer and schedule."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from plugformer.registry.contracts.data import Data
from plugformer.registry.contracts.parts import Role
from plugformer.registry.contracts.tokenizer import Tokenizer

Batch = dict[str, Tensor]
"""Each tensor has one row per example, so that a batch can be cut up among ranks and accumulated parts."""
Forward = Callable[..., Any]
ParameterRole = Role | Literal["vector", "filter"]
UpdateRule = Literal["adam", "muon"]
"""How large an update is: about the rate in each entry, or of spectral norm rate x sqrt(max(1, outputs / inputs))."""


@runtime_checkable
class TakesTargets(Protocol):
    """A model, or the trainer's stand-in for one, that says whether to leave the loss to its head."""

    @property
    def takes_targets(self) -> bool: ...


@dataclass(frozen=True)
class Loss:
    total: Tensor
    """Summed over the batch's targets."""
    count: int | Tensor
    """The number of targets."""
    auxiliary: Tensor | None = None
    sums: Mapping[str, Tensor] = field(default_factory=dict)
    """Other sums over the targets. Validation reports their means: a count of right answers gives accuracy."""


class MetricIdentity(NamedTuple):
    """What a metric's value means. Two runs are compared by a metric only if all three fields are equal."""

    quantity: str
    """What is scored. A metric may stand in for another of the same quantity, as bits per byte do for a loss."""
    targets: str
    """What it is scored on, usually as a hash."""
    unit: str = ""


class Task(ABC):
    """What a model is trained to do. Batches depend on the seed and the step alone, so that runs repeat."""

    default_data: ClassVar[str | None] = None
    """The `data` it reads when none is chosen."""
    file_data: ClassVar[str] = "text"
    """The `data` that reads `eval --input FILE`."""
    decodes: ClassVar[bool] = True
    """Whether its metrics may generate. If not, `eval` refuses decoding settings, which would do nothing."""
    metric_names: Mapping[str, Literal["lower", "higher"]] = {"val_loss": "lower"}
    """Each metric that it reports, and which way is better. The first is the headline."""
    tokenizer: Tokenizer | None = None
    """The fitted tokenizer, which is saved with the model."""
    content_hash: str | None = None
    """A hash of what it has read, for a source that gives no fingerprint. With None, a run hashes some batches."""
    notes: Sequence[str] = ()
    """Lines for the run's log, such as how many examples were truncated."""
    comparable_options: ClassVar[tuple[str, ...]] = ()
    """Its options that leave the meaning of its metrics alone, such as label smoothing. Arms may differ in these."""
    document_opening: tuple[int, ...] | None = None
    """The tokens that it puts before each text. Prompts to the trained model then start with them too."""
    document_closing: int | None = None
    """The token that it puts after each text, at which the trained model then stops."""
    takes_mixtures: ClassVar[bool] = False
    """Whether it can be made once for each source of a mixture. It then defines `fit_to_all`, and its batches hold
    `inputs` and `targets`, perhaps with `mask` and `documents`, whose rows can be padded and put together."""

    @property
    def headline(self) -> str:
        """The metric that picks the best checkpoint and ranks an ablation's arms."""
        return next(iter(self.metric_names))

    @abstractmethod
    def model_settings(self) -> dict[str, Any]:
        """What the task decides about the model, such as `vocab_size`."""

    def model_defaults(self) -> dict[str, Any]:
        """The components to fall back on when those of the base cannot do the task, such as its usual head."""
        return {}

    @abstractmethod
    def check(self, model: Any) -> None:
        """Raise ConfigError if this model cannot honestly do the task."""

    def suited_to(self, model: Any) -> "Task":
        """The task as it feeds a model that has passed `check`. Return a copy to change it: a sweep shares tasks."""
        return self

    @abstractmethod
    def batch(self, seed: int, step: int, size: int) -> Batch: ...

    @abstractmethod
    def validation(self, size: int) -> Iterator[Batch]:
        """The whole validation split."""

    @abstractmethod
    def loss(self, model: Forward, batch: Batch) -> Loss:
        """`model` is the model's forward pass, which may be compiled or distributed. Call it once.

        `plugformer.for_head` gives the arguments that let the head work out the loss, which some heads require.
        """

    def metrics(self, model: Any, val_loss: float) -> dict[str, float]:
        """Figures to report beside `val_loss`."""
        return {}

    def metric_identity(self, metric: str) -> MetricIdentity | None:
        """With None, the metric is taken to be over the data as a whole, whatever the tokenizer and the length.

        `val_loss`, `perplexity` and `accuracy` are then also tied to the `targets` of the validation batches.
        """
        return None

    def tokens(self, batch: Batch) -> int:
        """The real tokens that the model reads in a batch, for `tokens_per_second`."""
        sides = [(batch[ids], batch.get(mask)) for ids, mask in _SIDES if ids in batch]
        return sum(ids.shape[:2].numel() if mask is None else int(mask.sum()) for ids, mask in sides)

    @classmethod
    def fit_to_all(cls, tokenizer: Tokenizer, sources: Sequence[Data]) -> list[str]:
        """Fit the one tokenizer that the sources of a mixture share. Returns notes."""
        raise NotImplementedError

    def rows_for_mixture(self, seed: int, step: int, count: int) -> Batch:
        """A source's part of a mixed batch, where `count` differs from step to step."""
        return self.batch(seed, step, count)

    def rows_in_training_data(self) -> float | None:
        """How many rows of a batch it takes to read the training data once; None if the data never runs out."""
        return None

    def at_length(self, length: int) -> "Task | None":
        """The same task with validation sequences of another length; None if it has no length to vary."""
        return None


_SIDES = (("inputs", "mask"), ("source", "source_mask"))


@dataclass(frozen=True)
class NamedParameter:
    name: str
    """As in the model's `state_dict`."""
    parameter: nn.Parameter
    role: ParameterRole
    """From its `Linear` or `Table`, or its place. Gains and biases are vectors, and a convolution has filters."""
    stack: str | None
    """The name of its stack, such as "decoder"; None in the embedding and the head."""
    layer: int | None
    """Its layer in that stack, from 0; None outside the layers."""


@dataclass(frozen=True)
class Parameters:
    """A model's trainable parameters, sorted by role and shape."""

    hidden: list[nn.Parameter]
    """The matrices inside blocks."""
    outer: list[nn.Parameter]
    """Embeddings, heads and anything else with two or more axes."""
    vectors: list[nn.Parameter]
    """Gains and biases, which are never decayed."""
    stacked: list[nn.Parameter] = field(default_factory=list)
    """Those of `outer` that are stacks of hidden matrices, [..., outputs, inputs], such as a layer's experts."""
    named: list[NamedParameter] = field(default_factory=list)
    """All of them, each once, for an optimizer that groups them its own way."""


class Optimizer(ABC):
    default_lr: ClassVar[float]
    """The peak rate when `train.lr` is not given."""
    state_copies: ClassVar[int] = 0
    """At least how many numbers it keeps for each parameter, for the memory estimate."""

    @abstractmethod
    def create(self, parameters: Parameters, lr: float) -> list[torch.optim.Optimizer]:
        """PyTorch optimizers that between them update every parameter once."""

    def update_rule_of(self, optimizer: torch.optim.Optimizer) -> UpdateRule | None:
        """The rule of an optimizer from `create`, or None if unknown. A parametrization needs it to scale the rates."""
        return "adam" if isinstance(optimizer, torch.optim.Adam | torch.optim.AdamW) else None


class Schedule(ABC):
    @abstractmethod
    def factor(self, step: int, steps: int, warmup: int) -> float:
        """The multiple of the peak rate at `step`, counted from 0, once the `warmup` steps are over."""
