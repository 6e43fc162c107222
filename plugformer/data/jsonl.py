"""JSON Lines, and JSON arrays."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from plugformer.data.columns import Records, choose_columns
from plugformer.data.files import files_under
from plugformer.data.json_records import records_in
from plugformer.data.keys import Key, choose_keys, value_at
from plugformer.registry.contracts.data import Example


class JsonLines(Records):
    """One JSON record on each line, or one array of records, in a file or a folder of files."""

    def whole_rows(self, path: Path) -> Iterator[tuple[str, Any]]:
        return (row for file in files_under(path) for row in records_in(file))

    def rows(self, path: Path, fields: tuple[str, ...]) -> Iterator[Example]:
        keys: list[Key] | None = None
        for where, record in self.whole_rows(path):
            if isinstance(record, list):
                chosen = choose_columns(None, len(record), fields, self.columns, where)
                yield Example(tuple(record[index] for index in chosen), where)
                continue
            if keys is None:  # the first record decides, so that the order of keys in later ones does not matter
                keys, summary = choose_keys(record, fields, self.columns, where)
                self.notes.append(f"{path}: {summary}")
            yield Example(tuple(value_at(record, key) for key in keys), where)


class Json(JsonLines):
    """The same reader as `jsonl`, which finds arrays by itself."""
