"""CSV and TSV, as people and spreadsheets save them."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice, takewhile
from pathlib import Path
from typing import Any, NamedTuple

from plugformer.data.columns import Records, as_number, choose_columns, plain, usual_names
from plugformer.data.files import LARGEST_FILE, read_text
from plugformer.registry.contracts.data import Example
from plugformer.registry.errors import ConfigError, InputError

DELIMITERS = "\t;|,"
"""Where several fit, the first wins: prose has commas on every line more often than it has semicolons."""
SAMPLE = 500
NAME = re.compile(r"(?!(nan?|n/a|null|inf|infinity)$)[^\W\d][\w./-]*( [\w()]+){0,2}", re.IGNORECASE)
TOTALS = ("total", "totals", "grandtotal", "sum")
QUOTED = re.compile(r'"((?:[^"]|"")*)"')


class Row(NamedTuple):
    line: int
    cells: list[str]


class Csv(Records):
    """A table with or without a header. The `delimiter` and `header` are worked out unless they are given."""

    def __init__(self, *, header: bool | None = None, delimiter: str | None = None, **records: Any) -> None:
        super().__init__(**records)
        self.header, self.delimiter = header, {"tab": "\t", r"\t": "\t"}.get(delimiter or "", delimiter)
        if self.delimiter is not None and len(self.delimiter) != 1:
            raise ConfigError(f"data.delimiter={delimiter} must be one character, or the word tab.")

    def rows(self, path: Path, fields: tuple[str, ...]) -> Iterator[Example]:
        rows = _parse(read_text(path), self.delimiter, len(fields), path)
        if not rows:
            return
        width = Counter(len(row.cells) for row in reversed(rows)).most_common(1)[0][0]
        titles = list(takewhile(lambda row: sum(map(bool, row.cells)) == 1 < width, rows[:-1]))
        first, *body = _squared(rows[len(titles) :], width, path)
        names = first.cells if self._has_header(first, body, fields, path) else None
        if names is None:
            if titles and not self.skip_incomplete:
                raise InputError(
                    f"{path}, line {titles[0].line}: {max(titles[0].cells)[:40]!r} is a title or an incomplete row, "
                    "and no header follows to tell which. Remove it, or set data.skip_incomplete=true."
                )
            body = [*_squared(titles, width, path), first, *body]
        else:
            headless = [row for row in body if row.cells != names]
            if skipped := len(titles) + len(body) - len(headless):
                self.notes.append(f"{path}: skipped {skipped} title or repeated header row(s).")
            body = headless
        if len(body) > 1 and _is_total(body[-1], body[:-1]):
            raise InputError(f"{path}, line {body[-1].line}: {body[-1].cells} is a row of totals. Remove it.")
        used = [index for index in range(len(first.cells)) if any(row.cells[index] for row in (first, *body))]
        where = f"{path}, line {first.line},"
        if self.columns is None:
            chosen = [
                used[i] for i in choose_columns(names and [names[i] for i in used], len(used), fields, None, where)
            ]
        else:
            chosen = choose_columns(names, len(first.cells), fields, self.columns, where)
        roles = (f"{f} from column {names[i] if names else i}" for f, i in zip(fields, chosen, strict=True))
        self.notes.append(f"{path}: {len(body):,} rows{'' if names else ' and no header'}; {', '.join(roles)}.")
        for row in body:
            yield Example(tuple(row.cells[index] for index in chosen), f"{path}, line {row.line}")

    def _has_header(self, first: Row, body: list[Row], fields: tuple[str, ...], path: Path) -> bool:
        if self.header is not None:
            return self.header
        if any(isinstance(column, str) for column in self.columns or ()):
            return True
        others = [row.cells for row in body if row.cells != first.cells]
        columns = [(cell, [cells[i] for cells in others]) for i, cell in enumerate(first.cells) if cell]
        if any(cell in below or as_number(cell) is not None for cell, below in columns):
            return False
        if {plain(cell) for cell in first.cells} & usual_names(fields):
            return True
        if any(below and all(as_number(value) is not None for value in below) for _, below in columns):
            return all(NAME.fullmatch(cell) for cell, _ in columns)  # otherwise it is a row with a bad number
        categories = any(len(set(below)) * 2 <= len(below) > 0 for _, below in columns)
        prose = any(sum(" " in value for value in below) * 2 > len(below) for _, below in columns)
        if categories or (prose and not any(" " in cell for cell in first.cells)):
            raise InputError(
                f"{path}, line {first.line}: {first.cells} is unlike the rows below it, and may be a header. "
                "Say which with data.header=true or data.header=false."
            )
        return False


class Tsv(Csv):
    """The same reader as `csv`, which finds tabs by itself."""


def unquoted(cell: str) -> str:
    match = QUOTED.fullmatch(cell)
    return cell if match is None else match[1].replace('""', '"')


def _is_total(last: Row, above: list[Row]) -> bool:
    """It says so, and holds a number that no other row does."""
    numbers = [index for index, cell in enumerate(last.cells) if as_number(cell) is not None]
    return plain(last.cells[0]).rstrip(":") in TOTALS and any(
        all(row.cells[index] != last.cells[index] for row in above) for index in numbers
    )


def _parse(text: str, delimiter: str | None, wanted: int, path: Path) -> list[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), LARGEST_FILE))
    if declared := re.match(r"sep=(.)\n", text):  # Excel's own way to name the delimiter
        delimiter, text = delimiter or declared[1], text[declared.end() - 1 :]
    delimiter = delimiter or max(DELIMITERS, key=lambda candidate: _fit(text, candidate, wanted))
    return list(_rows(text, delimiter, path))


def _fit(text: str, delimiter: str, wanted: int) -> float:
    """The share of the first rows that this delimiter cuts into the same, sufficient, number of cells."""
    rows = islice(csv.reader(io.StringIO(text[: 1 << 20]), delimiter=delimiter), SAMPLE)
    widths = Counter(len(cells) for cells in rows if "".join(cells).strip(DELIMITERS + " "))
    share = max((n / widths.total() for width, n in widths.items() if width >= max(2, wanted)), default=0.0)
    return share if share >= 0.5 or wanted > 1 else 0.0


def _rows(text: str, delimiter: str, path: Path) -> Iterator[Row]:
    """Tab-separated files often hold quotes that are only text, so there a line is a row if every line can be."""
    if delimiter == "\t":
        rows = [Row(n, line.split("\t")) for n, line in enumerate(text.split("\n"), 1) if line.strip()]
        widths = [len(row.cells) for row in rows]
        titles = sum(1 for _ in takewhile(lambda row: len(row.cells) == 1 and '"' not in row.cells[0], rows))
        if len(set(widths[titles:])) == 1 and widths[-1] > 1:
            cleaned = (Row(line, [unquoted(cell.strip()).strip() for cell in cells]) for line, cells in rows)
            yield from (row for row in cleaned if any(row.cells))
            return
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


def _squared(rows: list[Row], width: int, path: Path) -> list[Row]:
    """Rows of one width. Empty cells at the end of a row may come or go."""
    for line, cells in rows:
        if any(cells[width:]):
            raise InputError(
                f"{path}, line {line}: there are {len(cells)} cells, and most rows have {width}. Put quotes around "
                "a cell that holds the delimiter, or set data.delimiter."
            )
    return [Row(line, (cells + [""] * width)[:width]) for line, cells in rows]
