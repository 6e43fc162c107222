"""Running text, read a passage at a time so that a corpus need not fit in memory."""

from collections.abc import Iterator
from functools import cached_property, partial
from itertools import groupby
from pathlib import Path
from typing import Any, Literal, TextIO

from plugformer.data.readers.files import fingerprint_files, open_text, reader_for
from plugformer.data.readers.splits import (
    HELD_OUT,
    FileData,
    Passages,
    ValidationShare,
    split_characters,
    split_documents,
)
from plugformer.registry.contracts.data import Passage, Text, TextData
from plugformer.registry.errors import InputError

PASSAGE = 1 << 18
"""How many characters of a file are read at a time."""


class TextFiles(FileData, TextData):
    """A UTF-8 text file, or a folder of them. The last `validation` share is held out.

    `documents` says what makes a document. With `auto`, one file is a single stream, and a folder's files are
    documents.
    """

    def __init__(self, *, documents: Literal["auto", "file", "paragraph", "line"] = "auto", **files: Any) -> None:
        super().__init__(**files)
        self.documents = documents

    def texts(self) -> tuple[Text, Text]:
        for side in self.sides:
            if not side.files:
                raise InputError(f"data.path={side.path} holds no files.")
            structured = [file for file in side.files if reader_for(file) in ("jsonl", "csv", "conll")]
            if structured and not self.as_is:
                raise InputError(
                    f"data=text would read {structured[0]} as prose, with all its markup. Use "
                    f"data={reader_for(structured[0])} for the records in it, name only the text files by a pattern "
                    "such as *.txt, or add data.as_is=true to learn the markup too."
                )
        files = [side.files for side in self.sides]
        unit: str | None = self.documents
        if unit == "auto":
            unit = "file" if max(map(len, files)) > 1 else None
        parts = [Passages(partial(_read, found, unit)) for found in files]
        if len(parts) == 2:
            return parts[0], parts[1]
        if unit is None:
            return split_characters(parts[0], self.validation)
        return split_documents(parts[0], self.validation)

    @cached_property
    def _fingerprint(self) -> str:
        return fingerprint_files(self.paths, "text", self.validation, self.documents)


class LanguageReference(TextData):
    """The language reference that ships with Python: about 0.4 MB of English, which varies with Python's version."""

    notes = ("The data is pydoc, Python's language reference. data=text data.path=FILE reads your own.",)

    def __init__(self, *, validation: ValidationShare = HELD_OUT) -> None:
        self.validation = validation

    def texts(self) -> tuple[str, str]:
        from pydoc_data.topics import topics

        # Topics quote each other at length. Deduplicating paragraphs prevents contamination between the splits.
        paragraphs = dict.fromkeys(p.strip("\n") for name in sorted(topics) for p in topics[name].split("\n\n"))
        text = "\n\n".join(paragraphs)
        cut = int(len(text) * (1 - self.validation))
        return text[:cut], text[cut:]


def _read(files: list[Path], unit: str | None) -> Iterator[Passage]:
    for path in files:
        with open_text(path, "data.path=") as file:
            if unit in (None, "file"):
                yield from _chunks(file, opens=unit == "file")
            elif unit == "line":
                yield from (Passage(line.removesuffix("\n"), True) for line in file if line.strip())
            else:
                yield from _paragraphs(file)


def _chunks(file: TextIO, opens: bool) -> Iterator[Passage]:
    """A whole file, in passages that end between words."""
    rest = ""
    while text := rest + (more := file.read(PASSAGE)):
        cut = _last_word_boundary(text) if len(more) == PASSAGE else len(text)
        yield Passage(text[:cut], opens)
        opens, rest = False, text[cut:]


def _paragraphs(file: TextIO) -> Iterator[Passage]:
    for filled, lines in groupby(file, lambda line: bool(line.strip())):
        if filled:
            yield Passage("".join(lines).removesuffix("\n"), True)


def _last_word_boundary(text: str) -> int:
    """The index of the last space between two words, where tokenizers split anyway. The length, if there is none."""
    for index in range(len(text) - 2, max(0, len(text) - 4096), -1):
        if text[index] == " " and not text[index - 1].isspace() and not text[index + 1].isspace():
            return index
    return len(text)
