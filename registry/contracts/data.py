"""Contracts for sources of data: running text, and examples with fields."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple


class Passage(NamedTuple):
    """A stretch of text that is tokenised by itself, so it should not end inside a word."""

    text: str
    opens: bool = False
    """Whether a new document starts with it."""


Text = str | Iterable[Passage]
"""Text that is too large to hold, or is made of documents, comes as passages that can be read more than once."""


class Example(NamedTuple):
    values: tuple[Any, ...]
    where: str
    """Its file and line, for messages."""


class Data:
    """A source of data. Each task says which sort it reads."""

    notes: Sequence[str] = ()
    """Lines for the run's log about what has been read, such as how many rows were skipped."""
    format_options: tuple[str, ...] = ()
    """Options that say how its files are written. They hold for other files too, when a trained model is given some."""

    def fingerprint(self) -> str | None:
        """A hash of the content and its split. With None, a run hashes what its task has read."""
        return None


class TextData(Data, ABC):
    @abstractmethod
    def texts(self) -> tuple[Text, Text]:
        """The training text and the validation text."""

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for text in self.texts():
            for passage in passages(text):
                digest.update(b"\xfe" * passage.opens + passage.text.encode(errors="surrogatepass"))
            digest.update(b"\xff")
        return digest.hexdigest()


class TokenData(Data, ABC):
    """Running text that has been tokenised already."""

    boundary: int | None = None
    """The token that parts documents. With None, each split is a single stream."""

    @abstractmethod
    def tokens(self) -> tuple[Any, Any]:
        """The training ids and the validation ids, each a NumPy array of one axis or indexed like one."""


class ExampleData(Data, ABC):
    @abstractmethod
    def examples(self, fields: tuple[str, ...]) -> tuple[Sequence[Example], Sequence[Example]]:
        """The training and validation examples, each with one value for each of `fields`.

        The built-in tasks ask for text, pair, label, score, source, target, words, tags, image (a path) and messages (a
        list of dicts with `role` and `content`).
        """


class Mixture(Data, ABC):
    """Several sources, from which a task draws its rows by weight."""

    @abstractmethod
    def parts(self) -> Mapping[str, tuple[Data, float]]:
        """Each source by its name, with its share of the training rows. The shares add up to 1."""


def passages(text: Text) -> Iterable[Passage]:
    return [Passage(text)] if isinstance(text, str) else text
