"""Which key of a record holds each field, where values may be records themselves."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from plugformer.data.readers.columns import Column, choose_columns, left_out
from plugformer.registry.errors import InputError

DEEPEST, MOST_ITEMS = 8, 8
"""How far into a record, and into a list in it, a key may reach."""

Key = tuple[str | int, ...]
"""The way to a value. `translation.en` is ("translation", "en"), and `answers.0` is ("answers", 0)."""


def choose_keys(
    record: Mapping[str, Any], fields: tuple[str, ...], columns: Sequence[Column] | None, where: str
) -> tuple[list[Key], str]:
    """Each field's key, and a line on what is read. A nested key is used only where `columns` names it."""
    outer = list(record)
    nested = {".".join(map(str, key)): key for key in _keys(record) if len(key) > 1}
    nested = {name: key for name, key in nested.items() if name not in record}
    try:
        if columns is None:
            chosen = choose_columns(outer, len(outer), fields, None, where)
        else:
            chosen = choose_columns([*outer, *nested], len(outer), fields, columns, where)
    except InputError as error:
        if columns is not None or not nested:
            raise
        raise InputError(f"{error} Its nested keys are {', '.join(list(nested)[:12])}.") from None
    names, keys = [*outer, *nested], [*((name,) for name in outer), *nested.values()]
    roles = (f"{field} from the key {names[index]}" for field, index in zip(fields, chosen, strict=True))
    touched = [outer.index(str(keys[index][0])) for index in chosen]
    return [keys[index] for index in chosen], f"{', '.join(roles)}.{left_out(outer, touched)}"


def value_at(value: Any, key: Key) -> Any:
    """The value under `key`, whose names match in any letter case. None if it is missing."""
    for part in key:
        if isinstance(part, int):
            value = value[part] if isinstance(value, list) and part < len(value) else None
        elif not isinstance(value, dict):
            return None
        elif part in value:
            value = value[part]
        else:
            value = next((item for name, item in value.items() if name.casefold() == part.casefold()), None)
    return value


def _keys(value: Any, way: Key = ()) -> Iterator[Key]:
    if len(way) == DEEPEST or not isinstance(value, dict | list):
        return
    for part, item in value.items() if isinstance(value, dict) else enumerate(value[:MOST_ITEMS]):
        yield (*way, part)
        yield from _keys(item, (*way, part))
