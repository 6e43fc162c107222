"""Opening users' files, and what the sources that read them have in common."""

import glob
import hashlib
import io
import random
import re
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Annotated, TextIO

from plugformer.data.readers.formats import DAMAGED, advice, open_bytes, reader_for
from plugformer.registry.contracts.data import Data, Example, ExampleData
from plugformer.registry.errors import InputError
from plugformer.registry.limits import LARGEST_FILE
from plugformer.registry.options import Bounds

HELD_OUT = 0.1
"""The default share of the data that is held out for validation."""

SPLITS = {"validation": {"dev", "val", "valid", "validation"}, "test": {"test"}, "train": {"train", "training"}}

Part = Annotated[float, Bounds(above=0, at_most=1)]


class _WithoutNul(io.BufferedReader):
    """NUL is valid UTF-8, so UTF-16 and files of token ids would otherwise pass for text."""

    def __init__(self, path: Path) -> None:
        super().__init__(open_bytes(path))
        self.path = path

    def read(self, size: int | None = -1) -> bytes:
        return self._checked(super().read(size))

    def read1(self, size: int = -1) -> bytes:
        return self._checked(super().read1(size))

    def _checked(self, chunk: bytes) -> bytes:
        if b"\0" in chunk:
            fix = _binary_advice(self.path) or "If it is text in another encoding, such as UTF-16, save it as UTF-8."
            raise InputError(f"{self.path} holds NUL characters, so it is not UTF-8 text. {fix}")
        return chunk


@contextmanager
def open_text(path: str | Path, key: str = "") -> Iterator[TextIO]:
    """A UTF-8 file, decompressed, with any line ends as newlines and no byte-order mark. `key` names it in messages."""
    path = Path(path).expanduser()
    try:
        with io.TextIOWrapper(_WithoutNul(path), encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError as error:
        where, fix = ("", known) if (known := _binary_advice(path)) else (_bad_line(path), "Save it as UTF-8.")
        raise InputError(f"{key}{path}{where} is not UTF-8 text ({error.reason}). {fix}") from None
    except DAMAGED as error:
        raise InputError(f"{key}{path} cannot be read: {getattr(error, 'strerror', None) or error}.") from None


def read_text(path: str | Path, key: str = "") -> str:
    with open_text(path, key) as file:
        size = Path(path).expanduser().stat().st_size
        text = "" if size > LARGEST_FILE else file.read(LARGEST_FILE + 1)
    if max(len(text), size) > LARGEST_FILE:
        raise InputError(f"{key}{path} is larger than the limit of {LARGEST_FILE // 2**20} MiB.")
    return text


def files_under(path: Path) -> list[Path]:
    """A file, those in a folder at any depth, or those that a pattern matches: by name, and without hidden ones."""
    if path.is_file():
        return [path]
    if not path.exists() and (matches := sorted(map(Path, glob.glob(str(path), recursive=True)))):  # noqa: PTH207
        return list(dict.fromkeys(file for match in matches if match.exists() for file in files_under(match)))
    if not path.is_dir():
        problem = "is a pipe or device, and the data is read more than once" if path.exists() else "does not exist"
        raise InputError(f"The data {path} {problem}. Give a file or a folder.")
    found = (file for file in path.rglob("*") if file.is_file())
    return sorted(file for file in found if not any(part.startswith(".") for part in file.relative_to(path).parts))


def reader_of(path: Path) -> str | None:
    """`reader_for`, extended to folders and patterns: the `data=` that suits most of their bytes."""
    sizes = Counter[str | None]()
    for file in files_under(path):
        sizes[reader_for(file)] += file.stat().st_size
    return max(sizes, key=sizes.__getitem__, default=None)


def hash_files(paths: Iterable[Path], *settings: object) -> str:
    """A hash of the contents and `settings`. Only names relative to each path count, so the data may be moved."""
    digest = hashlib.sha256(repr(settings).encode())
    for path in paths:
        for file in files_under(path):
            with file.open("rb") as stream:
                name = file.relative_to(path) if path.exists() else Path(file.name)
                digest.update(bytes(name) + hashlib.file_digest(stream, "sha256").digest())
    return digest.hexdigest()


def hold_out(examples: Sequence[Example], share: float) -> tuple[list[Example], list[Example]]:
    """A random share, since files are often sorted by label. It is the same under every seed."""
    draw = random.Random(0).random  # the one method whose stream Python promises to keep
    order = sorted(range(len(examples)), key=lambda _: draw())
    held = set(order[: max(1, round(share * len(examples)))])
    return [e for i, e in enumerate(examples) if i not in held], [e for i, e in enumerate(examples) if i in held]


class FileData(Data):
    """Reads `path`, and validates on `validation_path` or else on the share `validation` of `path`."""

    alternatives = ("validation", "validation_path")

    def __init__(self, *, path: str, validation: Part | None = None, validation_path: str | None = None) -> None:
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
        return hash_files(self.paths, type(self).__name__, settings)


class FileExamples(FileData, ExampleData):
    @abstractmethod
    def read(self, path: Path, fields: tuple[str, ...]) -> list[Example]: ...

    def examples(self, fields: tuple[str, ...]) -> tuple[Sequence[Example], Sequence[Example]]:
        parts = [self.read(path, fields) for path in self.paths]
        for path, part in zip(self.paths, parts, strict=True):
            if not part:
                raise InputError(f"{path} holds no examples.")
        return hold_out(parts[0], self.validation) if len(parts) == 1 else (parts[0], parts[1])


def _other_splits(folder: Path) -> list[str]:
    """What is named as held out, in a folder that also holds something named as training data."""
    names = sorted(path.name for path in folder.iterdir()) if folder.is_dir() else []
    held_out = [name for name in names if split_named(name) in ("validation", "test")]
    return held_out[:3] if "train" in map(split_named, names) else []


def split_named(name: str) -> str | None:
    """The split that a word in a file's name stands for."""
    words = set(re.split(r"[\W\d_]+", name.lower()))
    return next((split for split, names in SPLITS.items() if words & names), None)


def _binary_advice(path: Path) -> str:
    """Advice for a file that is not UTF-8. A text format's suffix gives none: data.csv may just be in UTF-16."""
    return advice(path, failed="" if (reader := reader_for(path)) in ("parquet", "tokens") else reader or "")


def _bad_line(path: Path) -> str:
    with io.BufferedReader(open_bytes(path)) as file:
        for number, line in enumerate(file, 1):
            if line.decode(errors="replace").encode() != line:
                return f", line {number},"
    return ""
