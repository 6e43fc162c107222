"""CoNLL columns: a word on each line, and an empty line after each sentence."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any

from plugformer.data.readers.columns import name_key, usual_names
from plugformer.data.readers.files import files_for, read_text
from plugformer.data.readers.splits import FileExamples, Side
from plugformer.data.readers.tables import unquoted
from plugformer.registry.contracts.data import Example
from plugformer.registry.errors import ConfigError, InputError

DELIMITERS = "\t;,| "
FIELDS = ("words", "tags")
OUTERMOST = (0, -1)
CONLLU = ("ID", "FORM", "LEMMA", "UPOS", "XPOS", "FEATS", "HEAD", "DEPREL", "DEPS", "MISC")
NODE, NOT_A_WORD = re.compile(r"\d+([-.]\d+)?"), re.compile(r"\d+[-.]\d+")
"""CoNLL-U's ids. 2-3 is a range of words that are written as one, and 5.1 a word that is not written at all."""
Rows = dict[int, list[str]]
"""Each line's cells, by its number."""


class Conll(FileExamples):
    """A CoNLL or CoNLL-U file, or a folder of them: a word and its tag on each line.

    They come from the first and last columns unless `columns` gives other positions. In CoNLL-U they are FORM and
    UPOS, and ranges and empty nodes are left out.
    """

    def __init__(self, *, columns: tuple[int, int] = OUTERMOST, **files: Any) -> None:
        super().__init__(**files)
        self.columns = columns

    def files(self, path: Path) -> list[Path]:
        return files_for("conll", path)

    def read(self, side: Side, fields: tuple[str, ...]) -> list[Example]:
        if fields != FIELDS:
            raise ConfigError(
                f"data=conll gives words and tags, and the task needs: {', '.join(fields)}. Use task=tag."
            )
        return [example for file in side.files for example in self._sentences(file)]

    def _sentences(self, path: Path) -> list[Example]:
        lines = read_text(path).split("\n")
        uncommented = [line.strip() for line in lines if not line.startswith("# ")]
        delimiter = max(DELIMITERS, key=lambda candidate: sum(candidate in line for line in uncommented))
        rows = {number: _cells(line, delimiter) for number, line in enumerate(lines, 1)}
        names = _conllu_names(lines, rows)
        kept, width, columns = self._conllu(path, rows, names) if names else self._plain_conll(path, rows)
        for number, cells in kept.items():
            if cells and (len(cells) != width or not all(cells[column] for column in columns)):
                raise InputError(
                    f"{path}, line {number}: {lines[number - 1][:60]!r} does not have the {width} columns of the "
                    "other lines. Give each word a tag, and start a comment or title with '# '."
                )
        sentences = [list(group) for filled, group in groupby(kept, lambda number: bool(kept[number])) if filled]
        examples = [
            Example(tuple([kept[n][column] for n in numbers] for column in columns), f"{path}, line {numbers[0]}")
            for numbers in sentences
        ]
        word, tag = (f"column {column % width}" + (f" ({names[column]})" if names else "") for column in columns)
        if self.columns == OUTERMOST and _are_ids([example.values[0] for example in examples]):
            raise InputError(
                f"{path}: {word} numbers the words, or names their document. Say where words and tags are, as in "
                "data.columns=[1,-1]."
            )
        if names and examples and all(set(example.values[1]) == {"_"} for example in examples):
            raise InputError(f"{path}: {tag} is empty throughout. Choose another, as with data.columns=[1,4].")
        self.notes.append(f"{path}: words from {word}, tags from {tag}.")
        return examples

    def _plain_conll(self, path: Path, rows: Rows) -> tuple[Rows, int, tuple[int, int]]:
        """The rows that are words or end a sentence, their width, and the columns to read."""
        widths = Counter(len(cells) for cells in rows.values() if cells)
        width = widths.most_common(1)[0][0] if widths else 2
        self._check_width(path, width)
        header = next((n for n, cells in list(rows.items())[:10] if len(cells) == width and self._is_header(cells)), 0)
        kept = {n: cells for n, cells in rows.items() if n > header and not _is_comment(cells, width)}
        if skipped := sum(bool(rows[number]) for number in rows.keys() - kept.keys()):
            self.notes.append(f"{path}: skipped {skipped:,} title, header, comment or -DOCSTART- line(s).")
        return kept, width, self.columns

    def _conllu(self, path: Path, rows: Rows, names: Sequence[str]) -> tuple[Rows, int, tuple[int, int]]:
        self._check_width(path, len(names))
        first = next(number for number, cells in rows.items() if cells and NODE.fullmatch(cells[0]))
        body = {n: cells for n, cells in rows.items() if n >= first and not "".join(cells).startswith("#")}
        kept = {n: cells for n, cells in body.items() if not (cells and NOT_A_WORD.fullmatch(cells[0]))}
        self.notes.append(f"{path} is CoNLL-U. Left out {len(body) - len(kept):,} range(s) and empty node(s).")
        usual = (names.index("FORM"), names.index("UPOS") if "UPOS" in names else -1)
        return kept, len(names), usual if self.columns == OUTERMOST else self.columns

    def _check_width(self, path: Path, width: int) -> None:
        if width < 2 or not all(-width <= column < width for column in self.columns):
            raise InputError(f"{path} has {width} column(s), too few for a word and a tag at {list(self.columns)}.")

    def _is_header(self, cells: list[str]) -> bool:
        return all(name_key(cells[c]) in usual_names([field]) for c, field in zip(self.columns, FIELDS, strict=True))


def _conllu_names(lines: list[str], rows: Rows) -> Sequence[str]:
    """The columns' names if most lines are CoNLL-U's, or none. CoNLL-U Plus declares its own on the first line."""
    declared = re.match(r"#\s*global\.columns\s*=\s*(ID .*)", lines[0])
    names = declared[1].split() if declared else CONLLU
    filled = [cells for cells in rows.values() if cells and not cells[0].startswith("#")]
    nodes = sum(len(cells) == len(names) and bool(NODE.fullmatch(cells[0])) for cells in filled)
    return names if "FORM" in names and 2 * nodes > len(filled) else ()


def _are_ids(sentences: list[list[str]]) -> bool:
    """Whether the "words" are really ids: they count upwards, or all name one document, as in CoNLL-2012."""
    pairs = [pair for words in sentences[:100] for pair in pairwise(words)]
    rising = sum(a.isdecimal() and len(a) < 16 and b == str(int(a) + 1) for a, b in pairs)
    return rising > 0.8 * len(pairs) or (len(pairs) > 3 and all(a == b for a, b in pairs))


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


def _is_comment(cells: list[str], width: int) -> bool:
    """Whether a line is a comment or -DOCSTART-. `#topic` is a word, and so is a `#` with only its tags after it."""
    first = cells[0] if cells else ""
    return first == "-DOCSTART-" or first.startswith("# ") or (first == "#" and len(cells) > width)
