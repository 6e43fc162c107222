"""Letting a `--plugin` file import the modules that lie beside it."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import invalidate_caches
from importlib.machinery import ModuleSpec
from pathlib import Path

from plugformer.registry.contents import parsed
from plugformer.registry.mentions import imported_names
from plugformer.registry.sources import Code, neighbour_spec, places_of

_added: set[str] = set()
"""The folders that were put on `sys.path` for a plugin's sake."""


@contextmanager
def importing_neighbours(plugin: Path) -> Iterator[None]:
    """While the plugin loads, its neighbours come before the user's other modules of the same names.

    Its folder then stays near the end of `sys.path`, for the imports inside its functions.
    """
    invalidate_caches()
    folder = plugin.parent
    sources = [file for file in Code.of([plugin], neighbours=folder).contents if file.suffix == ".py"]
    trees = [tree for file in sources if file.is_file() and (tree := parsed(file.read_bytes()))]
    names = {name for tree in trees for name, _ in imported_names(tree)}
    finder = _Finder({name: spec for name in names if (spec := neighbour_spec(name, folder))})
    for name, spec in finder.specs.items():
        loaded = getattr(sys.modules.get(name), "__spec__", None)
        if loaded is not None and [place.resolve() for place in places_of(loaded)] != places_of(spec):
            for namesake in [each for each in sys.modules if each.partition(".")[0] == name]:
                del sys.modules[namesake]
    _add_to_path(folder)
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)


def _add_to_path(folder: Path) -> None:
    """Put it on `sys.path`: after the libraries, which it must not hide, and before other plugins' folders."""
    if str(folder) in sys.path and str(folder) not in _added:
        return
    _added.add(str(folder))
    others = [entry for entry in sys.path if entry != str(folder)]
    first = next((index for index, entry in enumerate(others) if entry in _added), len(others))
    sys.path[:] = [*others[:first], str(folder), *others[first:]]


class _Finder:
    def __init__(self, specs: dict[str, ModuleSpec]) -> None:
        self.specs = specs

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        return self.specs.get(name)
