"""The hash that stands for the code behind a component."""

import ast
import hashlib
import re
import site
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib.metadata import entry_points
from importlib.util import find_spec
from itertools import islice
from pathlib import Path

from plugformer.identity.hashing import digest
from plugformer.identity.live_code import behaviour_of
from plugformer.registry.entries import Origin
from plugformer.registry.hooks import ENTRY_POINT_GROUP

RESULTS_VERSION = "1ebbdcf98e31dc6d"
"""Stands for plugformer's own code, so that an upgrade which changes no result keeps the finished runs of a sweep.

Replace it with any new text when a change moves a loss or a metric, as the losses in `tests/stored` will show.
"""
SOURCE_SUFFIXES = (".py", ".so", ".pyd", ".c", ".cpp", ".cu", ".cuh", ".h")
LIBRARY_SIZE = 2000
"""An imported folder with this many entries is a library's checkout or a folder of data, and no part of a plugin."""


@cache
def code_digest(origin: Origin) -> str:
    """A plugin's version and source, with the source of the local modules that it imports."""
    if origin.bundled:
        return RESULTS_VERSION
    points = [p for p in entry_points(group=ENTRY_POINT_GROUP) if p.dist and p.dist.name == origin.package]
    files = [Path(origin.file)] if origin.file else [f for p in points for f in _files(p.module.partition(".")[0])]
    seen = {"plugformer"}
    for file in files:  # a worklist: the files that each one imports are appended
        for name in sorted(set(_imports(file)) - seen):
            seen.add(name)
            files += _files(name, only_local=True)
    sources = sorted(hashlib.sha256(file.read_bytes()).hexdigest() for file in set(files))
    if (component := origin.component) is None:
        return digest(origin.version, sources)
    # The code is hashed again now, since a later notebook cell may have redefined a function that the class calls.
    # Mutable data counts only as it was at registration (`snapshot`), since the run itself may change it.
    return digest(sources, origin.snapshot, behaviour_of(component, component.__module__.__eq__, mutable=False))


def origin_in_session(component: type) -> Origin:
    """The origin of a class that was registered by a call in a script or a notebook, rather than by a plugin."""

    def is_own(module: str) -> bool:
        top = module.partition(".")[0]
        if module == component.__module__:
            return True
        if top == "plugformer" or not (file := _file_of(top)):
            return False
        return not _installed(Path(file).parent if Path(file).stem == "__init__" else Path(file))

    snapshot = digest(behaviour_of(component, is_own, mutable=True)) if isinstance(component, type) else ""
    return Origin("session", file=_file_of(component.__module__), component=component, snapshot=snapshot)


def _file_of(module: str) -> str:
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return file if Path(file).is_file() else ""


def _files(module: str, only_local: bool = False) -> list[Path]:
    """A module's source files. With `only_local`, there are none for a library."""
    try:
        spec = find_spec(module)
    except (ImportError, ValueError):
        return []
    if spec is None:
        return []
    own_file = [spec.origin] if spec.origin and spec.has_location else []
    places = [Path(place) for place in spec.submodule_search_locations or own_file]
    found: list[Path] = []
    for place in places:
        if only_local and _installed(place):
            continue
        paths = list(islice(place.rglob("*"), LIBRARY_SIZE if only_local else None)) if place.is_dir() else [place]
        if not (only_local and len(paths) == LIBRARY_SIZE):
            found += paths
    return [path for path in found if path.suffix in SOURCE_SUFFIXES and path.is_file()]


def _installed(place: Path) -> bool:
    """Whether a module is part of Python, or was put where it is by an installer, however Python came to find it."""
    roots = (sysconfig.get_path("stdlib"), *site.getsitepackages())
    return any(
        "site-packages" in path.parts or any(map(path.is_relative_to, roots)) or _in_a_wheel(path)
        for path in (place, place.resolve())
    )


def _in_a_wheel(path: Path) -> bool:
    records = (record.read_text("utf-8", "replace") for record in path.parent.glob("*.dist-info/RECORD"))
    return any(re.search(rf"^{re.escape(path.name)}[/,]", record, re.MULTILINE) for record in records)


def _imports(file: Path) -> Iterator[str]:
    """The top-level names of the modules that a source file imports."""
    if file.suffix != ".py":
        return
    with suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                yield node.module.partition(".")[0]
