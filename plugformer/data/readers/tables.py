"""CSV and TSV, as people and spreadsheets save them."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, dropwhile, islice, pairwise, takewhile
from pathlib import Path
from typing import Any, NamedTuple

from plugformer.data.readers.columns import choose_columns, name_key, unread_columns_note, usual_names
from plugformer.data.readers.conversations import NAMES as CHAT_NAMES
from plugformer.data.readers.files import advice, read_text, reader_for
from plugformer.data.readers.records import Records, as_number
from plugformer.registry.contracts.data import Example
from plugformer.registry.errors import ConfigError, InputError
from plugformer.registry.limits import LARGEST_FILE

NAME = re.compile(r"(?!(nan?|n/a|null|inf|infinity)$)(#\d* ?)?[^\W\d][\w./-]*( [\w()]+){0,2}", re.IGNORECASE)
"""What a column's name looks like: up to three words, and not a spelling of a missing or infinite number."""
TOTALS = ("total", "totals", "grandtotal", "sum")
DELIMITERS = "\t;|,"
"""Where several fit, the first wins: prose has commas on every line more often than it has semicolons."""
SAMPLE = 500
QUOTED = re.compile(r'"((?:[^"]|"")*)"')


class Row(NamedTuple):
    line: int
    cells: list[str]


class Csv(Records):
    """A CSV file, with or without a header. The `delimiter` and `header` are detected unless they are given."""

    def __init__(self, *, header: bool | None = None, delimiter: str | None = None, **records: Any) -> None:
        super().__init__(**records)
        self.header, self.delimiter = header, {"tab": "\t", r"\t": "\t"}.get(delimiter or "", delimiter)
        if self.delimiter is not None and len(self.delimiter) != 1:
            raise ConfigError(f"data.delimiter={delimiter} must be one character, or the word tab.")

    def rows(self, path: Path, fields: tuple[str, ...]) -> Iterator[Example]:
        if not (rows := self._read(path, len(fields))):
            return
        header, body = self._header_and_body(rows, fields, path)
        if len(body) > 1 and _is_total(body[-1], body[:-1]):
            raise InputError(f"{path}, line {body[-1].line}: {body[-1].cells} is a row of totals. Remove it.")
        names = None if header is None else header.cells
        chosen = self._choose(names, body if header is None else [header, *body], fields, path)
        roles = (f"{f} from column {names[i] if names else i}" for f, i in zip(fields, chosen, strict=True))
        summary = f"{path}: {len(body):,} rows{'' if names else ' and no header'}; {', '.join(roles)}."
        self.notes.append(summary + unread_columns_note(names or (), chosen))
        guessed = self.columns is None and names is None and "text" in fields
        if guessed and _are_ids([row.cells[chosen[fields.index("text")]] for row in body]):
            raise InputError(
                f"{path} has no text column: the one in its place holds rising numbers, as ids are. If they are the "
                "text, say so with data.columns=[...]."
            )
        for row in body:
            yield Example(tuple(row.cells[index] for index in chosen), f"{path}, line {row.line}")

    def whole_rows(self, path: Path) -> Iterator[tuple[str, Any]]:
        if rows := self._read(path, 1):
            header, body = self._header_and_body(rows, tuple(chain(*CHAT_NAMES.values())), path)
            for line, cells in body:
                yield f"{path}, line {line}", cells if header is None else dict(zip(header.cells, cells, strict=True))

    def _read(self, path: Path, wanted: int) -> list[Row]:
        if reader_for(path) == "jsonl":
            raise InputError(f"{path} would be cut up at its commas. {advice(path)}")
        return read_rows(path, self.delimiter, wanted)

    def _header_and_body(self, rows: list[Row], fields: tuple[str, ...], path: Path) -> tuple[Row | None, list[Row]]:
        """The header, if there is one, and the other rows, all padded to the commonest width.

        Leading rows with one filled cell count as titles if a header follows them, and as incomplete rows if not.
        """
        width = Counter(len(row.cells) for row in reversed(rows)).most_common(1)[0][0]

        def is_title(row: Row) -> bool:
            after_index = (
                width == 2 and not row.cells[0] and name_key(row.cells[-1]) in usual_names(fields)
            )  # by pandas
            return sum(map(bool, row.cells)) == 1 < width and not after_index

        titles = list(takewhile(is_title, rows[:-1]))
        first, *body = _padded(rows[len(titles) :], width, path)
        if self._has_header(first, body, fields, path):
            headless = [row for row in body if row.cells != first.cells]
            if skipped := len(titles) + len(body) - len(headless):
                self.notes.append(f"{path}: skipped {skipped} title or repeated header row(s).")
            return first, headless
        if titles and not self.skip_incomplete:
            raise InputError(
                f"{path}, line {titles[0].line}: {max(titles[0].cells)[:40]!r} is a title or an incomplete row, "
                "and no header follows to tell which. Remove it, or set data.skip_incomplete=true."
            )
        return None, [*_padded(titles, width, path), first, *body]

    def _choose(self, names: list[str] | None, rows: list[Row], fields: tuple[str, ...], path: Path) -> list[int]:
        """Each field's column. Empty columns count only when `columns` gives positions."""
        width, where = len(rows[0].cells), f"{path}, line {rows[0].line},"
        if self.columns is not None:
            return choose_columns(names, width, fields, self.columns, where)
        used = [index for index in range(width) if any(row.cells[index] for row in rows)]
        used_names = None if names is None else [names[index] for index in used]
        return [used[index] for index in choose_columns(used_names, len(used), fields, None, where)]

    def _has_header(self, first: Row, body: list[Row], fields: tuple[str, ...], path: Path) -> bool:
        """Whether the first row names the columns. Where the evidence is unclear, the user is asked to say."""
        if self.header is not None:
            return self.header
        if any(isinstance(column, str) for column in self.columns or ()):
            return True
        spelt = {name_key(cell) for cell in first.cells}
        if len(spelt & usual_names(fields)) >= len(fields) > 1:  # even if a text below is the word "text"
            return True
        others = [row.cells for row in body if row.cells != first.cells]
        columns = [(cell, [cells[i] for cells in others]) for i, cell in enumerate(first.cells) if cell]
        if any(cell in below or as_number(cell) is not None for cell, below in columns):
            return False
        if spelt & usual_names(fields):
            return True
        above_numbers = [cell for cell, below in columns if below and None not in map(as_number, below)]
        if above_numbers:  # one word above numbers may be a row with a bad number, unless the other cells are names too
            cells = above_numbers if len(above_numbers) > 1 else [cell for cell, _ in columns]
            return all(NAME.fullmatch(cell) for cell in cells)
        categories = any(below and 2 * len(set(below)) <= len(below) for _, below in columns)
        prose = any(sum(" " in value for value in below) * 2 > len(below) for _, below in columns)
        if categories or (prose and not any(" " in cell for cell in first.cells)):
            raise InputError(
                f"{path}, line {first.line}: {first.cells} is unlike the rows below it, and may be a header. "
                "Say which with data.header=true or data.header=false."
            )
        return False


class Tsv(Csv):
    """A tab-separated file. It is the same reader as `csv`, which detects tabs."""


def _are_ids(cells: list[str]) -> bool:
    """Whether the cells are whole numbers in rising order."""
    filled = list(filter(None, cells))
    rising = all((len(a), a) < (len(b), b) for a, b in pairwise(filled))
    return len(filled) > 2 and all(map(str.isdecimal, filled)) and rising


def _is_total(last: Row, above: list[Row]) -> bool:
    """Whether the last row starts with a word such as "Total", and holds a number that no row above does."""
    numbers = [index for index, cell in enumerate(last.cells) if as_number(cell) is not None]
    return name_key(last.cells[0]).rstrip(":") in TOTALS and any(
        all(row.cells[index] != last.cells[index] for row in above) for index in numbers
    )


def _padded(rows: list[Row], width: int, path: Path) -> list[Row]:
    """Rows of one width. Empty cells at the end of a row may come or go."""
    for line, cells in rows:
        if any(cells[width:]):
            raise InputError(
                f"{path}, line {line}: there are {len(cells)} cells, and most rows have {width}. Put quotes around "
                "a cell that holds the delimiter, or set data.delimiter."
            )
    return [Row(line, (cells + [""] * width)[:width]) for line, cells in rows]


def read_rows(path: Path, delimiter: str | None, wanted: int) -> list[Row]:
    """The rows that are not empty. With no `delimiter`, the one that best gives `wanted` cells or more is used."""
    text = read_text(path)
    csv.field_size_limit(max(csv.field_size_limit(), LARGEST_FILE))
    if declared := re.match(r"sep=(.)\n", text):  # Excel's own way to name the delimiter
        delimiter, text = delimiter or declared[1], text[declared.end() - 1 :]
    delimiter = delimiter or max(DELIMITERS, key=lambda candidate: _delimiter_score(text, candidate, wanted))
    if delimiter == "\t" and (rows := _tabbed_lines(text)) is not None:
        return rows
    return list(_quoted_rows(text, delimiter, path))


def unquoted(cell: str) -> str:
    match = QUOTED.fullmatch(cell)
    return cell if match is None else match[1].replace('""', '"')


def _delimiter_score(text: str, delimiter: str, wanted: int) -> float:
    """The share of the first rows that this delimiter cuts into the same, sufficient, number of cells."""
    rows = islice(csv.reader(io.StringIO(text[: 1 << 20]), delimiter=delimiter), SAMPLE)
    widths = Counter(len(cells) for cells in rows if "".join(cells).strip(DELIMITERS + " "))
    share = max((n / widths.total() for width, n in widths.items() if width >= max(2, wanted)), default=0.0)
    return share if share >= 0.5 or wanted > 1 else 0.0


def _tabbed_lines(text: str) -> list[Row] | None:
    """Each line as a row, or None if their widths differ. In TSV, a quotation mark is often just part of the text."""
    rows = [Row(number, line.split("\t")) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    below_titles = dropwhile(lambda row: len(row.cells) == 1 and '"' not in row.cells[0], rows)
    widths = {len(row.cells) for row in below_titles}
    if len(widths) != 1 or widths == {1}:
        return None
    cleaned = (Row(line, [unquoted(cell.strip()).strip() for cell in cells]) for line, cells in rows)
    return [row for row in cleaned if any(row.cells)]


def _quoted_rows(text: str, delimiter: str, path: Path) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    line = 1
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
