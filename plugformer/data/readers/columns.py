"""Which column of a table, or key of a record, holds each field that a task asks for."""

import math
import re
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from unicodedata import normalize

from plugformer.data.readers.conversations import MESSAGES, as_messages, named_by_position
from plugformer.data.readers.files import FileExamples
from plugformer.data.readers.text import Passages, split_documents
from plugformer.registry.contracts.data import Example, Passage, Text, TextData
from plugformer.registry.errors import InputError, suggest

Column = int | str

NAMES = {
    "text": "text sentence sentence1 text1 texta sentencea premise question1 #1string review content document",
    "pair": "pair sentence2 text2 textb sentenceb textpair hypothesis question2 #2string",
    "label": "label labels class category goldlabel sentiment target quality",
    "score": "score similarity label",
    "source": "source src input article document text",
    "target": "target tgt trg output summary highlights translation",
    "words": "words word tokens token",
    "tags": "tags tag nertags ner labels label",
    "image": "image file filename path",
}
"""The usual names of each field, best first, as `plain` writes them."""
ABOUT_THE_ROW = re.compile(
    r"(.*[\W_])?(id|ids|idx|index|uid|uuid|guid|url|date|time|timestamp|split|fold)|.*(?-i:[a-z]I[dD])"
    r"|#|no\.?|row|unnamed: ?\d+|lang|language|user|username",
    re.IGNORECASE,
)
"""Names of columns that number or describe a row, and are not its content."""
UNLIKE = {
    **dict.fromkeys(("text", "pair", "source", "words", "image"), ("label", "score", "tags")),
    **dict.fromkeys(("label", "score", "tags"), ("text", "pair", "words")),
}
"""For each field, the fields that it must not be mistaken for: a column called `label` is never read as the text."""


def plain(name: str) -> str:
    """A column's name without case, spaces, `_` or `-`, for comparing."""
    return re.sub(r"[\s_-]", "", name).casefold()


def usual_names(fields: Iterable[str]) -> set[str]:
    return {name for field in fields for name in NAMES.get(field, field).split()}


def choose_columns(
    names: Sequence[str] | None, width: int, fields: tuple[str, ...], columns: Sequence[Column] | None, where: str
) -> list[int]:
    """The index of each field's column. `names` is the header, if there is one.

    Unless the user gave `columns`, fields are found by their usual names. Those still missing take the remaining
    columns in order, provided that there are exactly as many.
    """
    if columns is not None:
        if len(columns) != len(fields):
            raise InputError(f"data.columns={list(columns)} must give one column for each of: {', '.join(fields)}.")
        return [_find(column, names, width, where) for column in columns]
    keys, found = [plain(name) for name in names or ()], dict[str, int]()
    for field in fields:
        matches = [i for name in NAMES.get(field, field).split() for i, key in enumerate(keys) if key == name]
        if (matches := [i for i in matches if i not in found.values()]) and keys.count(keys[matches[0]]) == 1:
            found[field] = matches[0]
    spare = [index for index in range(width) if index not in found.values()]
    missing = [field for field in fields if field not in found]
    if missing and len(spare) != len(missing):
        held = f"{width} column(s)" if names is None else ", ".join(map(repr, names))
        raise InputError(
            f"{where} has {held}, and the task needs: {', '.join(fields)}. Say which they are with "
            f"data.columns=[...], by name or by position from 0."
        )
    for field, index in zip(missing, spare, strict=False):
        if names is not None and _name_contradicts(names[index], field):
            raise InputError(
                f"{where} has no {field} column: it has {', '.join(map(repr, names))}, and the name {names[index]!r} "
                f"says that it is something else. If it does hold the {field}, say so with data.columns=[...]."
            )
        found[field] = index
    return [found[field] for field in fields]


def _name_contradicts(name: str, field: str) -> bool:
    other_fields = usual_names(UNLIKE.get(field, ())) - usual_names(["target"])  # a target may be a text or a label
    numbers_classes = field in ("label", "tags") and plain(name).startswith(tuple(usual_names([field])))  # label_id
    return plain(name) in other_fields or (bool(ABOUT_THE_ROW.fullmatch(name.strip())) and not numbers_classes)


def _find(column: Column, names: Sequence[str] | None, width: int, where: str) -> int:
    if isinstance(column, int):
        if not -width <= column < width:
            raise InputError(f"data.columns holds {column}, but {where} has the columns 0 to {width - 1}.")
        return column % width
    matches = [index for index, name in enumerate(names or ()) if plain(name) == plain(column)]
    if len(matches) != 1:
        problem = "several" if matches else "none"
        raise InputError(f"data.columns holds {column!r}, and {where} has {problem}. {suggest(column, names or ())}")
    return matches[0]


class Records(FileExamples, TextData):
    """Rows with columns. As running text, each row's text is one document."""

    def __init__(
        self, *, columns: tuple[Column, ...] | None = None, skip_incomplete: bool = False, **files: Any
    ) -> None:
        super().__init__(**files)
        self.columns, self.skip_incomplete = columns, skip_incomplete

    @abstractmethod
    def rows(self, path: Path, fields: tuple[str, ...]) -> Iterator[Example]: ...

    def whole_rows(self, path: Path) -> Iterator[tuple[str, Any]]:
        """Each row's file and line, and all its values. Conversations need them all, as their columns vary."""
        return ((row.where, dict(zip(MESSAGES, row.values, strict=True))) for row in self.rows(path, MESSAGES))

    def read(self, path: Path, fields: tuple[str, ...]) -> list[Example]:
        return list(self._complete_rows(path, fields))

    def texts(self) -> tuple[Text, Text]:
        def documents(path: Path) -> Iterator[Passage]:
            return (Passage(as_text(row, 0), True) for row in self._complete_rows(path, ("text",)))

        parts = [Passages(partial(documents, path)) for path in self.paths]
        return split_documents(parts[0], self.validation) if len(parts) == 1 else (parts[0], parts[1])

    def _conversations(self, path: Path) -> Iterator[Example]:
        if self.columns is None:
            rows = self.whole_rows(path)
        else:
            names = named_by_position(len(self.columns))
            rows = ((row.where, dict(zip(names, row.values, strict=True))) for row in self.rows(path, names))
        summaries: dict[str, None] = {}
        for where, row in rows:
            messages, summary = as_messages(row, where)
            summaries[summary] = None
            yield Example((messages,), where)
        self.notes += [f"{path}: {summary}" for summary in list(summaries)[:3]]

    def _complete_rows(self, path: Path, fields: tuple[str, ...]) -> Iterator[Example]:
        """The rows with a value in every field. Any other is an error, or is skipped with `skip_incomplete`."""
        skipped = 0
        for row in self._conversations(path) if fields == MESSAGES else self.rows(path, fields):
            empty = [field for field, value in zip(fields, row.values, strict=True) if _blank(value)]
            empty = ["prompt or reply"] if empty and fields == MESSAGES else empty
            faults = [f"the {field} is empty. Fill it in" for field in empty]
            texts = [turn["content"] for turn in row.values[0] or ()] if fields == MESSAGES else row.values
            if any(isinstance(text, str) and "\0" in text for text in texts):
                faults.append("it holds NUL, which is not text. Remove that")
            if faults and not self.skip_incomplete:
                raise InputError(f"{row.where}: {faults[0]}, or set data.skip_incomplete=true to leave such rows out.")
            skipped += bool(faults)
            if not faults:
                yield row
        if skipped:
            self.notes.append(f"{path}: skipped {skipped:,} incomplete row(s).")


def left_out(names: Sequence[str], chosen: Sequence[int]) -> str:
    """A sentence for the log that lists the columns that were not chosen; empty if all were."""
    unused = [name for index, name in enumerate(names) if name and index not in chosen]
    return f" Not read: {', '.join(unused[:8])}{', ...' * (len(unused) > 8)}." if unused else ""


def as_text(example: Example, index: int) -> str:
    value = example.values[index]
    if not isinstance(value, str | int | float):
        raise InputError(f"{example.where}: expected text, not {str(value)[:60]}. {_non_text_advice(value)}")
    return str(value)


def _non_text_advice(value: object) -> str:
    first = value[0] if isinstance(value, list) and value else None
    if isinstance(first, dict) and first.keys() & {"role", "from"}:
        return "Conversations are for task=chat."
    if isinstance(first, int):
        return "If these are token ids, save them as a .npy file for data=tokens."
    nested = " A nested key is written with a dot, as in data.columns=[outer.inner]." * isinstance(value, dict)
    return f"Check data.columns.{nested}"


def as_number(value: object) -> float | None:
    """A number written with a decimal point or a decimal comma; None for anything else."""
    number = re.fullmatch(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?", normalize("NFKC", str(value)).strip())
    return None if number is None else float(number[0].replace(",", "."))


def _blank(value: object) -> bool:
    missing = value is None or (isinstance(value, float) and math.isnan(value))  # as pandas writes it
    return missing or value == [] or (isinstance(value, str) and not value.strip())
