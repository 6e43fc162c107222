"""Cutting delimited text into rows of cells."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from itertools import dropwhile, islice
from pathlib import Path
from typing import NamedTuple

from plugformer.data.readers.files import read_text
from plugformer.registry.errors import InputError
from plugformer.registry.limits import LARGEST_FILE

DELIMITERS = "\t;|,"
"""Where several fit, the first wins: prose has commas on every line more often than it has semicolons."""
SAMPLE = 500
QUOTED = re.compile(r'"((?:[^"]|"")*)"')


class Row(NamedTuple):
    line: int
    cells: list[str]


def read_rows(path: Path, delimiter: str | None, wanted: int) -> list[Row]:
    """The rows that are not empty. With no `delimiter`, the one that best gives `wanted` cells or more is used."""
    text = read_text(path)
    csv.field_size_limit(max(csv.field_size_limit(), LARGEST_FILE))
    if declared := re.match(r"sep=(.)\n", text):  # Excel's own way to name the delimiter
        delimiter, text = delimiter or declared[1], text[declared.end() - 1 :]
    delimiter = delimiter or max(DELIMITERS, key=lambda candidate: _fit(text, candidate, wanted))
    if delimiter == "\t" and (rows := _tabbed_lines(text)) is not None:
        return rows
    return list(_quoted_rows(text, delimiter, path))


def unquoted(cell: str) -> str:
    match = QUOTED.fullmatch(cell)
    return cell if match is None else match[1].replace('""', '"')


def _fit(text: str, delimiter: str, wanted: int) -> float:
    """The share of the first rows that this delimiter cuts into the same, sufficient, number of cells."""
    rows = islice(csv.reader(io.StringIO(text[: 1 << 20]), delimiter=delimiter), SAMPLE)
    widths = Counter(len(cells) for cells in rows if "".join(cells).strip(DELIMITERS + " "))
    share = max((n / widths.total() for width, n in widths.items() if width >= max(2, wanted)), default=0.0)
    return share if share >= 0.5 or wanted > 1 else 0.0


def _tabbed_lines(text: str) -> list[Row] | None:
    """Tab-separated files often hold quotes that are only text, so there a line is a row if every line can be."""
    rows = [Row(number, line.split("\t")) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    below_titles = dropwhile(lambda row: len(row.cells) == 1 and '"' not in row.cells[0], rows)
    widths = {len(row.cells) for row in below_titles}
    if len(widths) != 1 or widths == {1}:
        return None
    cleaned = (Row(line, [unquoted(cell.strip()).strip() for cell in cells]) for line, cells in rows)
    return [row for row in cleaned if any(row.cells)]


def _quoted_rows(text: str, delimiter: str, path: Path) -> Iterator[Row]:
    reader, line = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True), 1
    try:
        for cells in reader:
            if any(cells := [cell.strip() for cell in cells]):
                yield Row(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line}: a quotation mark is out of place ({error}). Put quotes around the whole cell, "
            "and double those inside it."
        ) from None
