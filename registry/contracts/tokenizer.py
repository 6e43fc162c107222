"""The tokenizer contract: between text and token ids."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any


class Tokenizer(ABC):
    choice: Any = None
    """The name and options that it was made from. The framework sets this, and saves it with `state`."""
    restored = False
    """True if it came with a checkpoint, in which case a task must not fit it again."""

    @property
    @abstractmethod
    def vocab_size(self) -> int: ...

    @abstractmethod
    def fit(self, training: Sequence[str], held_out: Sequence[str]) -> None:
        """Learn a vocabulary from `training`. Only the alphabet may be taken from `held_out`."""

    @abstractmethod
    def encode(self, text: str) -> list[int]: ...

    @abstractmethod
    def decode(self, tokens: Sequence[int]) -> str: ...

    @abstractmethod
    def state(self) -> Any:
        """What `fit` learnt, as JSON data."""

    @abstractmethod
    def restore(self, state: Any) -> None: ...
