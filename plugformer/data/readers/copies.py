"""Duplicate examples: what makes two examples copies of each other, and keeping copies on one side of a split."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from unicodedata import normalize

from plugformer.registry.contracts.data import Example

INPUTS = ("text", "pair", "source", "words", "image", "messages")
ANSWERS = ("label", "score", "target", "tags")
KEY_BYTES = 8


def example_key(example: Example, fields: tuple[str, ...]) -> bytes:
    """A hash of what the model is given, so the same input with another label has the same key.

    An image counts by its bytes, a conversation without its replies, and a text without its spacing. Where a task's
    fields have names of its own, the last is taken for the answer.
    """
    given = [(field, value) for field, value in zip(fields, example.values, strict=True) if field not in ANSWERS]
    if len(given) == len(fields) > 1 and fields[-1] not in INPUTS:
        given.pop()
    return _hash([_input(field, value) for field, value in given] or example.values)


def _input(field: str, value: Any) -> Any:
    if field == "image" and isinstance(value, str | Path):
        try:
            return hashlib.sha256(Path(value).read_bytes()).digest()
        except (OSError, ValueError):  # the task says what is wrong with it
            return value
    if field == "messages" and isinstance(value, list):
        asked = [turn for turn in value if isinstance(turn, Mapping) and turn.get("role") != "assistant"]
        return [(turn.get("role"), turn.get("content")) for turn in asked] or value
    if field == "words" and isinstance(value, list):
        return " ".join(map(str, value))
    return value


def _hash(value: Any) -> bytes:
    return hashlib.blake2b(ascii(_plain(value)).encode(), digest_size=KEY_BYTES).digest()


def _plain(value: Any) -> Any:
    """The value in one spelling, whatever format it was read from. Arrays are written out, as their repr is cut."""
    if isinstance(value, str | int | float):
        return " ".join(normalize("NFC", str(value)).split())
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Mapping):
        return [(str(key), _plain(value[key])) for key in sorted(value, key=str)]
    return value.tolist() if hasattr(value, "tolist") else value
