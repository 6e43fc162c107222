"""JSON Lines, and JSON arrays."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from plugformer.data.readers.columns import Key, choose_columns, choose_keys, value_at
from plugformer.data.readers.files import advice, open_text, suffix_of
from plugformer.data.readers.records import Records
from plugformer.data.readers.splits import Side
from plugformer.registry.contracts.data import Example
from plugformer.registry.errors import InputError
from plugformer.registry.limits import LARGEST_RECORD

CHUNK = 1 << 20
SPACE = re.compile(r"\s*")


class JsonLines(Records):
    """JSON Lines, or one JSON array of records, in a file or a folder of files."""

    def whole_rows(self, side: Side) -> Iterator[tuple[str, Any]]:
        return (row for file in side.files for row in records_in(file))

    def rows(self, side: Side, fields: tuple[str, ...]) -> Iterator[Example]:
        keys: list[Key] | None = None
        for where, record in self.whole_rows(side):
            if isinstance(record, list):
                chosen = choose_columns(None, len(record), fields, self.columns, where)
                yield Example(tuple(record[index] for index in chosen), where)
                continue
            if keys is None:  # the first record decides, so that the order of keys in later ones does not matter
                keys, summary = choose_keys(record, fields, self.columns, where)
                self.notes.append(f"{side}: {summary}")
            yield Example(tuple(value_at(record, key) for key in keys), where)


class Json(JsonLines):
    """A JSON array of records. It is the same reader as `jsonl`, which detects arrays."""


def records_in(path: Path) -> Iterator[tuple[str, Any]]:
    """Each record, an object or a list, with its place for messages."""
    with open_text(path) as file:
        in_lines = _is_json_lines(file.read(CHUNK).lstrip(), suffix_of(path))
    with open_text(path) as file:
        records = _lines(file, path) if in_lines else _StreamingParser(file, path).records()
        first = list(islice(records, 2))
        if len(first) == 1 and suffix_of(path) == ".json" and (inner := _wrapped(first[0][1])):
            yield from ((f"{path}, record {number}", record) for number, record in enumerate(inner, 1))
        else:
            yield from chain(first, records)


def _is_json_lines(head: str, suffix: str) -> bool:
    """Whether a file that starts with `head` is JSON Lines, rather than one array or pretty-printed objects.

    A leading `[` does not settle it, since each line of JSON Lines may be an array.
    """
    line, _, rest = head.partition("\n")
    if not line.startswith("["):
        return line.strip() != "{"
    try:
        items = json.loads(line)
    except (ValueError, RecursionError):
        return suffix != ".json" and not re.match(r"\[\s*(\{|$)", line)
    return bool(rest.strip()) or not (suffix == ".json" or all(isinstance(item, dict) for item in items))


def _wrapped(record: Any) -> list[Any] | None:
    """The records of a file such as {"version": 1, "data": [...]}, unless they are the turns of one conversation."""
    if not isinstance(record, dict):
        return None
    lists = [value for value in record.values() if isinstance(value, list) and value]
    lists = [items for items in lists if all(isinstance(item, dict) for item in items)]
    return lists[0] if len(lists) == 1 and not lists[0][0].keys() & {"role", "from"} else None


def _lines(file: TextIO, path: Path) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(file, 1):
        if not line.strip():
            continue
        where = f"{path}, line {number}"
        try:
            record = _check_surrogates(json.loads(line), line)
        except (ValueError, RecursionError) as error:
            raise _invalid(where, error, advice(path, "jsonl") or "Put one whole record on each line.") from None
        if not isinstance(record, dict | list):
            raise InputError(f'{where} is not a record. Write an object, such as {{"text": "..."}}.')
        yield where, record


class _StreamingParser:
    """A streaming parser for one large JSON array, or for pretty-printed objects that follow one another."""

    def __init__(self, file: TextIO, path: Path) -> None:
        self.file, self.path, self.decoder = file, path, json.JSONDecoder()
        self.text, self.at, self.line = "", 0, 1

    def records(self) -> Iterator[tuple[str, Any]]:
        if not self._take("["):
            while self._peek():
                yield self._record()
            return
        while not self._take("]"):
            yield self._record()
            if not self._take(",") and self._peek() != "]":
                problem = "a comma is missing" if self._peek() else "the array is not closed"
                raise _invalid(f"{self.path}, line {self.line}", problem, "Mend the file there.")
        if self._peek():
            raise _invalid(f"{self.path}, line {self.line}", "more follows the array", "Keep one array to a file.")

    def _record(self) -> tuple[str, Any]:
        """A bare text in an array is a record with one column."""
        self._peek()
        while True:
            try:
                value, end = self.decoder.raw_decode(self.text, self.at)
                if end < len(self.text) or not self._read_more():  # a number may go on in the next chunk
                    value = _check_surrogates(value, self.text[self.at : end])
                    break
            except (ValueError, RecursionError) as error:
                if not (isinstance(error, json.JSONDecodeError) and self._read_more()):
                    line = self.line + self.text.count("\n", self.at, getattr(error, "pos", self.at))
                    raise _invalid(f"{self.path}, line {line}", error, "Mend the file there.") from None
        where = f"{self.path}, line {self.line}"
        self._move(end)
        return where, value if isinstance(value, dict | list) else [value]

    def _peek(self) -> str:
        """The next character that is not a space, or nothing at the end."""
        while True:
            self._move(SPACE.match(self.text, self.at).end())  # type: ignore[union-attr]
            if self.at < len(self.text) or not self._read_more():
                return self.text[self.at : self.at + 1]

    def _take(self, character: str) -> bool:
        if found := self._peek() == character:
            self.at += 1
        return found

    def _move(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.at = to

    def _read_more(self) -> bool:
        held = len(self.text) - self.at
        if held > LARGEST_RECORD:
            return False
        if more := self.file.read(max(CHUNK, held)):
            self.text, self.at = self.text[self.at :] + more, 0
        return bool(more)


def _check_surrogates(record: Any, text: str) -> Any:
    """Raises ValueError for half of a surrogate pair, which is no character."""
    if "\\ud" in text or "\\uD" in text:
        json.dumps(record, ensure_ascii=False).encode()
    return record


def _invalid(where: str, error: object, fix: str) -> InputError:
    reason = getattr(error, "msg", None) or getattr(error, "reason", error)
    return InputError(f"{where} is not valid JSON ({reason}). {fix}")
