"""The importer contract: another library's checkpoint as a composition of ordinary components, and back."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from torch import Size, Tensor

from plugformer.registry.contracts.tokenizer import Tokenizer


class Pretrained(ABC):
    """A trained model that has been opened. None of its weights is in memory yet."""

    source: str
    base: dict[str, Any]
    """The composition, as plain data in the form of a preset."""
    origin: Any = None
    """JSON data that stays with the model, through checkpoints too, for the importer's own use on export."""
    heads: Mapping[str, Mapping[str, Any]] = {}
    """By a head's name, the options that a swap to that head starts from."""
    tokenizer: Tokenizer | None = None
    """An instance of a registered class, so that checkpoints can store it."""
    longest_trained = 0
    """The greatest `train.length` that it was trained at here, if that is known."""
    earlier_runs = 0
    """How many of plugformer's own runs have trained it, one after another."""

    @abstractmethod
    def tensors(self, wanted: Mapping[str, Size]) -> Iterator[tuple[str, Tensor]]:
        """Yield each tensor of `base`'s model once, under its `state_dict` name. The model takes it over as it is.

        Raise CheckpointError for a stored tensor that has no place. The framework checks names and shapes.
        """


@dataclass(frozen=True)
class Draft:
    """One way to export a model. The framework calls `write` only if `base` builds the very same function."""

    name: str
    base: dict[str, Any]
    """What importing the written files would give."""
    write: Callable[[Path], None]
    """Fills an empty folder."""


class Importer(ABC):
    """`pretrained=SOURCE` goes to the first importer that does not decline it, bundled ones first."""

    @abstractmethod
    def declines(self, source: str) -> str | None:
        """Why this importer cannot read `source`, or None if it can."""

    @abstractmethod
    def open(self, source: str) -> Pretrained: ...

    def drafts(self, model: Any) -> Iterator[Draft]:
        """The forms that might hold `model`, likeliest first. An importer that only reads has none."""
        return iter(())


class ModelFamily(ABC):
    """One architecture of another library, registered under that library's name for it. An importer looks it up.

    For transformers, subclass `plugformer.plugins.huggingface.Family`.
    """

    model_type: ClassVar[str]

    @abstractmethod
    def body(self, documents: Callable[[str], Any]) -> dict[str, Any]:
        """The composition that its config describes, apart from the head. `documents` reads a JSON file by name."""
