"""The format number that checkpoints, runs, training state and sweeps carry, and reading their JSON by it.

A new key with a default needs no new format: see `defaults.py`. For any other change, raise `FORMAT`, add a module
like `format_1.py` that upgrades the last one, and store sample folders with `tests/stored/make.py`.
"""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

from plugformer.composition.spec import Tree
from plugformer.registry.errors import CheckpointError
from plugformer.stored import format_1
from plugformer.utils.storage import read_json

FORMAT = 2


class NewerFormat(CheckpointError):
    """A later release wrote the file. It must never be taken for a damaged one, which may be replaced."""


def format_of(data: Tree, path: Path) -> int:
    """Refuses a format that this release does not know."""
    if type(number := data.get("format", 1)) is not int or number < 1:
        raise ValueError(f"its 'format' is {json.dumps(number)[:40]}")
    if number > FORMAT:
        raise NewerFormat(f"{path} has format {number}, and this release reads {FORMAT}. Upgrade plugformer.")
    return number


def _read_upgraded(path: Path, from_format_1: Callable[[Tree], Tree]) -> Tree:
    """The file's contents in the current format. The file itself is left as it is."""
    data = read_json(path)
    return data if format_of(data, path) == FORMAT else from_format_1(data) | {"format": FORMAT}


def read_checkpoint(path: Path, eos_of: Callable[[Tree], int | None]) -> Tree:
    """`eos_of` gives the EOS of the tokenizer in a description, which an upgrade may need."""
    return _read_upgraded(path, partial(format_1.upgrade_checkpoint, folder=path.parent, eos_of=eos_of))


def read_state(path: Path) -> Tree:
    return _read_upgraded(path, format_1.upgrade_state)


def read_sweep(path: Path) -> Tree:
    return _read_upgraded(path, format_1.upgrade_sweep)
