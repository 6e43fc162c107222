"""CoNLL columns: a word on each line, and an empty line after each sentence."""

import csv
from collections import Counter
from itertools import groupby
from pathlib import Path
from typing import Any

from plugformer.data.columns import plain, usual_names
from plugformer.data.delimited import unquoted
from plugformer.data.files import FileExamples, read_text
from plugformer.registry.contracts.data import Example
from plugformer.registry.errors import ConfigError, InputError

DELIMITERS = "\t;,| "
FIELDS = ("words", "tags")


class Conll(FileExamples):
    """Words and their tags, from the first and last columns unless `columns` gives other positions."""

    def __init__(self, *, columns: tuple[int, int] = (0, -1), **files: Any) -> None:
        super().__init__(**files)
        self.columns = columns

    def read(self, path: Path, fields: tuple[str, ...]) -> list[Example]:
        if fields != FIELDS:
            raise ConfigError(
                f"data=conll gives words and tags, and the task needs: {', '.join(fields)}. Use task=tag."
            )
        lines = read_text(path).split("\n")
        delimiter = max(DELIMITERS, key=lambda candidate: sum(candidate in line.strip() for line in lines))
        rows = {number: _cells(line, delimiter) for number, line in enumerate(lines, 1)}
        widths = Counter(len(cells) for cells in rows.values() if cells)
        width = widths.most_common(1)[0][0] if widths else 2
        if width < 2 or not all(-width <= column < width for column in self.columns):
            raise InputError(f"{path} has {width} column(s), too few for a word and a tag at {list(self.columns)}.")
        header = next((n for n, cells in list(rows.items())[:10] if len(cells) == width and self._names(cells)), 0)
        kept = {n: cells for n, cells in rows.items() if n > header and not _remark(cells, width)}
        if skipped := sum(bool(rows[number]) for number in rows.keys() - kept.keys()):
            self.notes.append(f"{path}: skipped {skipped:,} title, header, comment or -DOCSTART- line(s).")
        for number, cells in kept.items():
            if cells and (len(cells) != width or not all(cells[column] for column in self.columns)):
                raise InputError(
                    f"{path}, line {number}: {lines[number - 1][:60]!r} does not have the {width} columns of the "
                    "other lines. Give each word a tag, and start a comment or title with '# '."
                )
        sentences = [list(group) for filled, group in groupby(kept, lambda number: bool(kept[number])) if filled]
        return [
            Example(tuple([kept[n][column] for n in numbers] for column in self.columns), f"{path}, line {numbers[0]}")
            for numbers in sentences
        ]

    def _names(self, cells: list[str]) -> bool:
        return all(plain(cells[c]) in usual_names([field]) for c, field in zip(self.columns, FIELDS, strict=True))


def _cells(line: str, delimiter: str) -> list[str]:
    if delimiter == " ":
        cells = [cell for cell in line.split(" ") if cell.strip()]
    elif delimiter == "\t":
        cells = [unquoted(cell) or cell for cell in line.split("\t")]
    else:
        cells = next(csv.reader([line], delimiter=delimiter))
    cells = [cell.strip(" ") for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _remark(cells: list[str], width: int) -> bool:
    """A hashtag is a word, and so is a lone #. A comment is a # followed by a space and other than a tag."""
    first = cells[0] if cells else ""
    return first == "-DOCSTART-" or first.startswith("# ") or (first == "#" and len(cells) > width)
