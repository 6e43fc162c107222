"""Reading the JSON that describes a checkpoint, a run's training state or a sweep. Damage raises Python's errors."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from plugformer.composition.spec import Tree
from plugformer.stored import format_1
from plugformer.stored.formats import read_upgraded


def read_checkpoint(path: Path, eos_of: Callable[[Tree], int | None]) -> Tree:
    """`eos_of` gives the EOS of the tokenizer in a description, which an upgrade may need."""
    return read_upgraded(path, partial(format_1.upgrade_checkpoint, folder=path.parent, eos_of=eos_of))


def read_state(path: Path) -> Tree:
    return read_upgraded(path, format_1.upgrade_state)


def read_sweep(path: Path) -> Tree:
    return read_upgraded(path, format_1.upgrade_sweep)
