"""JSON Lines."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from plugformer.data.columns import Records, choose_columns, left_out
from plugformer.data.files import files_under, open_text
from plugformer.registry.contracts.data import Example
from plugformer.registry.errors import InputError


class JsonLines(Records):
    """One JSON object or array on each line, in a file or a folder of files."""

    def rows(self, path: Path, fields: tuple[str, ...]) -> Iterator[Example]:
        keys: list[str] | None = None
        for where, record in _records(path):
            if isinstance(record, list):
                chosen = choose_columns(None, len(record), fields, self.columns, where)
                yield Example(tuple(record[index] for index in chosen), where)
                continue
            if keys is None:  # the first record decides, so that the order of keys in later ones does not matter
                names = list(record)
                chosen = choose_columns(names, len(names), fields, self.columns, where)
                keys = [names[index] for index in chosen]
                roles = (f"{field} from the key {key}" for field, key in zip(fields, keys, strict=True))
                self.notes.append(f"{path}: {', '.join(roles)}.{left_out(names, chosen)}")
            folded = {name.casefold(): value for name, value in record.items()}
            yield Example(tuple(record.get(key, folded.get(key.casefold())) for key in keys), where)


def _records(path: Path) -> Iterator[tuple[str, Any]]:
    for name in files_under(path):
        with open_text(name) as file:
            for number, line in enumerate(file, 1):
                if not line.strip():
                    continue
                where = f"{name}, line {number}"
                try:
                    record = json.loads(line)
                    if "\\ud" in line.lower():
                        json.dumps(record, ensure_ascii=False).encode()  # half of a surrogate pair is no character
                except (ValueError, RecursionError) as error:
                    reason = getattr(error, "msg", None) or getattr(error, "reason", error)
                    raise InputError(
                        f"{where} is not valid JSON ({reason}). Put one whole record on each line."
                    ) from None
                if not isinstance(record, dict | list):
                    raise InputError(f'{where} is not a record. Write an object, such as {{"text": "..."}}.')
                yield where, record
