"""The format number that checkpoints, runs, training state and sweeps carry, and reading their JSON by it.

A new key with a default needs no new format: see `defaults.py`. For any other change, raise `FORMAT`, add a module
like `format_1.py` that upgrades the last one, and store sample folders with `tests/stored/make.py`.
"""

import json
from collections.abc import Callable
from pathlib import Path

from plugformer.composition.spec import Tree
from plugformer.registry.errors import CheckpointError

FORMAT = 2


class NewerFormat(CheckpointError):
    """A later release wrote the file. It must never be taken for a damaged one, which may be replaced."""


def read_json(path: Path) -> Tree:
    """Raises ValueError unless the file holds a JSON object."""
    try:
        data = json.loads(path.read_text("utf-8-sig"))
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(data, dict):
        raise ValueError("it does not hold an object")
    return data


def format_of(data: Tree, path: Path) -> int:
    """Refuses a format that this release does not know."""
    if type(number := data.get("format", 1)) is not int or number < 1:
        raise ValueError(f"its 'format' is {json.dumps(number)[:40]}")
    if number > FORMAT:
        raise NewerFormat(f"{path} has format {number}, and this release reads {FORMAT}. Upgrade plugformer.")
    return number


def read_upgraded(path: Path, from_format_1: Callable[[Tree], Tree]) -> Tree:
    """The file's contents in the current format. The file itself is left as it is."""
    data = read_json(path)
    return data if format_of(data, path) == FORMAT else from_format_1(data) | {"format": FORMAT}
