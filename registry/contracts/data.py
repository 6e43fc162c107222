"""The data contract: sources of text, of token ids and of examples with fields."""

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
"""A string, or else passages that can be iterated more than once, for text that is large or is made of documents."""


class Example(NamedTuple):
    """One row of a data set."""

    values: tuple[Any, ...]
    """One value for each of the fields that were asked for."""
    where: str
    """Its file and line, for messages."""


class Data:
    """A data source. Subclass one of the classes below, according to what the task reads."""

    notes: Sequence[str] = ()
    """Lines for the run's log about what has been read, such as how many rows were skipped."""
    format_options: tuple[str, ...] = ()
    """The options that describe its files' format. They carry over when the trained model is given other files, and
    the user must state any other that the run had set. If none is listed, all carry over but those that name files."""

    def fingerprint(self) -> str | None:
        """A hash of the content and its split, with any files that the content names, such as images.

        With None, a run hashes what its task has read.
        """
        return None


class TextData(Data, ABC):
    """Running text."""

    @abstractmethod
    def texts(self) -> tuple[Text, Text]:
        """The training text and the validation text. Each is a string, or a re-iterable of `Passage`."""

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for text in self.texts():
            for passage in passages(text):
                if passage.opens:
                    digest.update(b"\xfe")  # like 0xff, this byte never occurs in UTF-8
                digest.update(passage.text.encode(errors="surrogatepass"))
            digest.update(b"\xff")
        return digest.hexdigest()

    def omission_hash(self) -> str:
        """For the framework: a hash of which parts of the training text a run leaves out, for the token cache."""
        return ""


class TokenData(Data, ABC):
    """Running text that has been tokenised already."""

    boundary: int | None = None
    """The token id that separates documents. With None, each split is a single stream, or has `document_starts`."""

    @abstractmethod
    def tokens(self) -> tuple[Any, Any]:
        """The training ids and the validation ids, each a NumPy array of one axis or indexed like one.

        Either may have the attribute `document_starts`: an array of the positions at which its documents start, in
        ascending order and from 0. `boundary` overrides it.
        """


class ExampleData(Data, ABC):
    """Examples with named fields, such as the rows of a table."""

    @abstractmethod
    def examples(self, fields: tuple[str, ...]) -> tuple[Sequence[Example], Sequence[Example]]:
        """The training and the validation examples. Each `Example` has one value for each of `fields`.

        The built-in tasks ask for text, pair, label, score, source, target, words, tags, image (a path) and messages (a
        list of dicts with `role` and `content`). A run leaves out training examples whose input is in the validation
        ones too.
        """


class Mixture(Data, ABC):
    """Several sources, from which a task draws its rows by weight."""

    @abstractmethod
    def parts(self) -> Mapping[str, tuple[Data, float]]:
        """Each source by its name, with its share of the training rows. The shares add up to 1."""


def passages(text: Text) -> Iterable[Passage]:
    return [Passage(text)] if isinstance(text, str) else text
