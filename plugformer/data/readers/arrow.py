"""Parquet and Arrow files, read a few rows at a time through pyarrow."""

import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from plugformer.data.readers.columns import choose_keys, value_at
from plugformer.data.readers.files import (
    ARROW_FILE,
    ARROW_STREAM,
    PARQUET,
    advice,
    files_under,
    first_bytes,
    read_text,
    reader_for,
)
from plugformer.data.readers.padding import Struct
from plugformer.data.readers.records import Records
from plugformer.data.readers.splits import Side
from plugformer.registry.contracts.data import Example
from plugformer.registry.errors import InputError
from plugformer.registry.extras import require

ROWS, BUFFER = 128, 1 << 20
"""How many rows become Python objects at a time, and the bytes of the read buffer."""
INDEX = "__index_level_"
"""The prefix of the columns in which pandas saves its index."""


class Parquet(Records):
    """A Parquet file, or a folder of Parquet or Arrow files such as Hugging Face datasets' `save_to_disk` writes."""

    def whole_rows(self, side: Side) -> Iterator[tuple[str, Any]]:
        return (row for file in side.files for row in _rows(file, None, _partition(file, side.path)))

    def rows(self, side: Side, fields: tuple[str, ...]) -> Iterator[Example]:
        if (first := next(self.whole_rows(side), None)) is None:
            return
        keys, summary = choose_keys(first[1], fields, self.columns, first[0].removesuffix(", row 1"))
        self.notes.append(f"{side}: {summary}")
        for file in side.files:
            for where, record in _rows(file, [str(key[0]) for key in keys], _partition(file, side.path)):
                yield Example(tuple(value_at(record, key) for key in keys), where)

    def files(self, path: Path) -> list[Path]:
        """Writers leave other files beside the data, such as _SUCCESS and dataset_info.json."""
        if path.is_file():
            return [path]
        found = files_under(path)
        tables = [file for file in found if reader_for(file) == "parquet" or first_bytes(file, 4) == PARQUET]
        tables = [file for file in tables if not file.name.startswith("_") and _is_data_file(file)]
        if not tables:
            hint = next((f" {file.name}: {text}" for file in found if (text := advice(file))), "")
            raise InputError(f"{path} holds no Parquet or Arrow files.{hint}")
        return tables


class Arrow(Parquet):
    """An Arrow or Feather file. It is the same reader as `parquet`, which detects the format."""


def _is_data_file(file: Path) -> bool:
    """False for a cache file of the datasets library: one that the state.json beside it does not list as data."""
    try:
        state = json.loads(read_text(file.with_name("state.json")))
        return file.name in [each["filename"] for each in state["_data_files"]]
    except (InputError, ValueError, KeyError, TypeError):
        return True


def _partition(file: Path, top: Path) -> dict[str, str]:
    """The columns that a Hive-partitioned dataset keeps in its folders' names, as in label=good/part-0.parquet."""
    pairs = (folder.partition("=") for folder in (file.relative_to(top).parts[:-1] if top.is_dir() else ()))
    try:
        return {name: unquote(value, errors="strict") for name, equals, value in pairs if equals}
    except UnicodeDecodeError:
        raise InputError(f"{file.parent} has a name whose %-escapes are not UTF-8. Rename it.") from None


def _rows(file: Path, wanted: Sequence[str] | None, common: dict[str, str]) -> Iterator[tuple[str, dict[str, Any]]]:
    wanted = None if wanted is None else [name for name in wanted if name not in common]
    arrow, number = require("pyarrow", "data", "data=parquet"), 0
    try:
        for batch in _batches(arrow, file, wanted):
            batch = batch.select(_columns(batch.schema.names, wanted, file))
            decoders = {field.name: its for field in batch.schema if (its := _decoder(arrow, field.type))}
            for first in range(0, batch.num_rows, ROWS):
                for record in batch.slice(first, ROWS).to_pylist():
                    number += 1
                    decoded = {name: decode(record[name]) for name, decode in decoders.items()}
                    yield f"{file}, row {number}", record | decoded | common
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{file}, row {number} has a value of Arrow's JSON type that is not JSON: {error}") from None
    except (arrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise InputError(f"{file} is damaged or cut short: {str(error).strip()}") from None


def _decoder(arrow: Any, kind: Any) -> Callable[[Any], Any] | None:
    """What turns pyarrow's Python value of this type into what JSON would give. None if they are the same.

    The datasets library stores turns with different keys, and columns of mixed types, as Arrow's JSON type.
    """
    decode: Callable[[Any], Any]
    if isinstance(kind, arrow.JsonType):
        decode = json.loads
    elif arrow.types.is_struct(kind):
        fields = {field.name: its for field in kind if (its := _decoder(arrow, field.type))}

        def decode(value: Any) -> Any:
            return Struct(value, **{name: its(value[name]) for name, its in fields.items()})
    elif arrow.types.is_map(kind):
        of_item = _decoder(arrow, kind.item_type)

        def decode(pairs: Any) -> Any:
            return {str(key): of_item(item) if of_item else item for key, item in pairs}
    elif hasattr(kind, "value_field") and (of_each := _decoder(arrow, kind.value_type)):  # any kind of list

        def decode(items: Any) -> Any:
            return [of_each(item) for item in items]
    else:
        return None
    return lambda value: None if value is None else decode(value)


def _batches(arrow: Any, file: Path, wanted: Sequence[str] | None) -> Iterator[Any]:
    head = first_bytes(file)
    if head.startswith(PARQUET):  # buffered, since one group of rows may be the whole file
        parquet = require("pyarrow.parquet", "data", "data=parquet")
        with parquet.ParquetFile(file, buffer_size=BUFFER, pre_buffer=False) as table:
            columns = _columns(table.schema_arrow.names, wanted, file)
            for group in range(table.num_row_groups):
                yield from table.iter_batches(ROWS, [group], columns, use_threads=False)
    elif head.startswith(ARROW_FILE):
        with arrow.OSFile(str(file)) as source:
            reader = arrow.ipc.open_file(source)
            yield from map(reader.get_batch, range(reader.num_record_batches))
    elif head.startswith(ARROW_STREAM):
        with arrow.OSFile(str(file)) as source:
            yield from arrow.ipc.open_stream(source)
    elif head.startswith(b"version "):
        raise InputError(
            f"{file} is neither Parquet nor Arrow. It is a pointer of Git LFS: fetch the file with `git lfs pull`."
        )
    else:
        raise InputError(f"{file} is neither Parquet nor Arrow. {advice(file, 'parquet')}".strip())


def _columns(names: Sequence[str], wanted: Sequence[str] | None, file: Path) -> list[str]:
    if wanted is None:
        return [name for name in names if not name.startswith(INDEX)]
    spelt = {name.casefold(): name for name in names} | {name: name for name in names}
    if missing := [name for name in wanted if name not in spelt and name.casefold() not in spelt]:
        raise InputError(f"{file} has {', '.join(map(repr, names))}, and lacks {missing[0]!r} of the files before it.")
    return list(dict.fromkeys(spelt.get(name) or spelt[name.casefold()] for name in wanted))
