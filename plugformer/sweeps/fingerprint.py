"""A hash of all that decides a run's result but its seed. It names the run's folder, so no result goes stale."""

import ast
import hashlib
import json
import site
import sysconfig
import zlib
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path

import torch

from plugformer.checkpoint import checked
from plugformer.composition.spec import Choice, Tree
from plugformer.models import Blueprint
from plugformer.registry.entries import Entry, Origin
from plugformer.registry.hooks import ENTRY_POINT_GROUP
from plugformer.sweeps.manifest import settings_of
from plugformer.training.job import Job

OWN_PACKAGES = ("registry", "components", "plugins", "composition", "data", "tasks", "training")
SOURCE_SUFFIXES = (".py", ".so", ".pyd", ".c", ".cpp", ".cu", ".cuh", ".h")

_weights: dict[str, str] = {}


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=repr).encode()).hexdigest()[:16]


def settings(job: Job) -> Tree:
    return settings_of(job.blueprint.spec.to_data(), job.run.to_data(), job.data_hash)


def fingerprint(job: Job) -> str:
    slots = [(kind, choice) for kind, choice in vars(job.run).items() if isinstance(choice, Choice)]
    choices, registry = [*job.blueprint.spec.choices(), *slots], job.config.registry
    entries: list[Entry] = [registry[kind].find(choice.name) for kind, choice in choices]
    if any("backends" in entry.needs for entry in entries):
        entries += registry["backend"].values()
    code = sorted({code_digest(entry.origin) for entry in entries})
    # Options may name files, such as word vectors. The data has a hash of its own.
    texts = [value for kind, choice in choices if kind != "data" for _, value in choice.pairs if isinstance(value, str)]
    stamps = [stamp for text in texts if (stamp := _stamp(text))]
    return digest(settings(job), code, _weights_digest(job.blueprint), tokenizer_digest(job), stamps)


def tokenizer_digest(job: Job) -> str:
    tokenizer = job.task.tokenizer
    return "" if tokenizer is None else digest(tokenizer.choice.name, tokenizer.state())


def forget() -> None:
    """Source and weights are read once for each command."""
    code_digest.cache_clear()
    _weights.clear()


def _weights_digest(blueprint: Blueprint) -> str | None:
    if (checkpoint := blueprint.checkpoint) is None:
        return None
    if checkpoint.source not in _weights:
        sums = {
            name: zlib.crc32(tensor.detach().flatten().view(torch.uint8).numpy().data)
            for name, tensor in checked(checkpoint, blueprint.original)
        }
        _weights[checkpoint.source] = digest(sums)
    return _weights[checkpoint.source]


@cache
def code_digest(origin: Origin) -> str:
    """A plugin's version and source, with the source of the local modules that it imports."""
    if origin.bundled:
        files = [*Path(__file__).parents[1].glob("*.py"), *(f for p in OWN_PACKAGES for f in _files(f"plugformer.{p}"))]
    else:
        points = [p for p in entry_points(group=ENTRY_POINT_GROUP) if p.dist and p.dist.name == origin.package]
        files = [Path(origin.file)] if origin.file else [f for p in points for f in _files(p.module.partition(".")[0])]
        seen = {"plugformer"}
        for file in files:  # it grows
            for name in sorted(set(_imports(file)) - seen):
                seen.add(name)
                files += _files(name, only_local=True)
    return digest(origin.version, sorted(hashlib.sha256(file.read_bytes()).hexdigest() for file in set(files)))


def _files(module: str, only_local: bool = False) -> list[Path]:
    try:
        spec = find_spec(module)
    except (ImportError, ValueError):
        return []
    if spec is None:
        return []
    own_file = [spec.origin] if spec.origin and spec.has_location else []
    places = [Path(place) for place in spec.submodule_search_locations or own_file]
    places = [place for place in places if not (only_local and _installed(place))]
    found = (path for place in places for path in (place.rglob("*") if place.is_dir() else [place]))
    return [path for path in found if path.suffix in SOURCE_SUFFIXES and path.is_file()]


def _installed(path: Path) -> bool:
    roots = (sysconfig.get_path("stdlib"), *site.getsitepackages())
    return "site-packages" in path.parts or any(map(path.is_relative_to, roots))


def _imports(file: Path) -> Iterator[str]:
    with suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(file.read_bytes())) if file.suffix == ".py" else ():
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                yield node.module.partition(".")[0]


def _stamp(file: str) -> tuple[str, int, int] | None:
    """A file may be too large to read for every run, so its size and time of writing stand for it."""
    with suppress(OSError, ValueError, RuntimeError):
        if (path := Path(file).expanduser()).is_file():
            return path.name, path.stat().st_size, path.stat().st_mtime_ns
    return None
