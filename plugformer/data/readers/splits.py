"""The train/validation split, and the base classes of the sources that read `data.path`."""

import math
import random
import re
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Annotated

from plugformer.data.readers.files import fingerprint_files
from plugformer.registry.contracts.data import Data, Example, ExampleData, Passage, Text
from plugformer.registry.errors import InputError
from plugformer.registry.options import Bounds

HELD_OUT = 0.1
"""The default share of the data that is held out for validation."""
SPLIT_NAMES = {"validation": {"dev", "val", "valid", "validation"}, "test": {"test"}, "train": {"train", "training"}}

ValidationShare = Annotated[float, Bounds(above=0, at_most=1)]


def split_examples(examples: Sequence[Example], share: float) -> tuple[list[Example], list[Example]]:
    """Hold out a random `share` for validation, since files are often sorted by label. No run's seed changes it."""
    draw = random.Random(0).random  # unlike `shuffle`, it gives the same numbers in every version of Python
    order = sorted(range(len(examples)), key=lambda _: draw())
    held = set(order[: max(1, round(share * len(examples)))])
    training = [example for index, example in enumerate(examples) if index not in held]
    validation = [example for index, example in enumerate(examples) if index in held]
    return training, validation


class FileData(Data):
    """Reads `path`, and validates on `validation_path` or else on the share `validation` of `path`.

    It warns where the paths suggest contamination of the training data by the validation or test set.

    The fingerprint covers the class's name, and its attributes' names, order and values. Changing any of those in a
    subclass makes stored runs see other data, so that they no longer resume.
    """

    alternatives = ("validation", "validation_path")

    def __init__(
        self, *, path: str, validation: ValidationShare | None = None, validation_path: str | None = None
    ) -> None:
        self.paths = [Path(given).expanduser() for given in (path, validation_path) if given is not None]
        self.validation = validation or HELD_OUT
        self.notes: list[str] = []
        if len(self.paths) == 2 and self.paths[0].resolve() == self.paths[1].resolve():
            self.notes.append(f"{path} is both the training and the validation data.")
        if splits := _other_splits(self.paths[0]):
            self.notes.append(
                f"Warning: {path} is read whole, with {', '.join(splits)}. To keep the splits apart, name the training "
                "one in data.path and the held-out one in data.validation_path."
            )

    def fingerprint(self) -> str:
        return self._fingerprint

    @cached_property
    def _fingerprint(self) -> str:
        settings = {name: value for name, value in vars(self).items() if name not in ("paths", "notes")}
        return fingerprint_files(self.paths, type(self).__name__, settings)


class FileExamples(FileData, ExampleData):
    """Files that hold a finite set of examples. A subclass reads one path, and this class splits the result."""

    @abstractmethod
    def read(self, path: Path, fields: tuple[str, ...]) -> list[Example]: ...

    def examples(self, fields: tuple[str, ...]) -> tuple[Sequence[Example], Sequence[Example]]:
        parts = [self.read(path, fields) for path in self.paths]
        for path, part in zip(self.paths, parts, strict=True):
            if not part:
                raise InputError(f"{path} holds no examples.")
        return split_examples(parts[0], self.validation) if len(parts) == 1 else (parts[0], parts[1])


def _other_splits(folder: Path) -> list[str]:
    """Up to three entries named as validation or test data, if the folder also has one named as training data."""
    names = sorted(path.name for path in folder.iterdir()) if folder.is_dir() else []
    held_out = [name for name in names if split_named(name) in ("validation", "test")]
    return held_out[:3] if "train" in map(split_named, names) else []


def split_named(name: str) -> str | None:
    """The split ("train", "validation" or "test") that a file's name mentions, if any."""
    words = set(re.split(r"[\W\d_]+", name.lower()))
    return next((split for split, names in SPLIT_NAMES.items() if words & names), None)


@dataclass(frozen=True)
class Passages:
    """An iterable that reads its passages again on each pass, so that a corpus need not fit in memory."""

    read: Callable[[], Iterator[Passage]]

    def __iter__(self) -> Iterator[Passage]:
        return self.read()


def split_characters(text: Passages, share: float) -> tuple[Text, Text]:
    """Hold out the last `share` of the characters."""
    cut = int(sum(len(passage.text) for passage in text) * (1 - share))

    def between(start: int, stop: float) -> Iterator[Passage]:
        position = 0
        for passage in text:
            if position >= stop:
                break
            if part := passage.text[max(0, start - position) : int(min(len(passage.text), stop - position))]:
                yield Passage(part)
            position += len(passage.text)

    return Passages(partial(between, 0, cut)), Passages(partial(between, cut, math.inf))


def split_documents(text: Passages, share: float) -> tuple[Text, Text]:
    """Hold out the last `share` of the documents."""
    count = sum(passage.opens for passage in text)
    cut = count - max(1, round(count * share))

    def side(held_out: bool) -> Iterator[Passage]:
        documents_seen = 0
        for passage in text:
            if passage.opens:
                documents_seen += 1
            if (documents_seen > cut) == held_out:
                yield passage

    return Passages(partial(side, False)), Passages(partial(side, True))
