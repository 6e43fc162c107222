"""Which plugins a model needs, and finding the same ones again."""

import warnings
from collections.abc import Iterable
from typing import Any

from plugformer.composition.bundled_names import with_bundled_names
from plugformer.composition.spec import Choice, Tree, kind_of
from plugformer.identity.code import code_digest
from plugformer.registry.catalog import Registry
from plugformer.registry.errors import CheckpointError, PluginWarning
from plugformer.registry.kinds import LISTS


def plugins_used(choices: Iterable[tuple[str, Choice]], registry: Registry) -> list[Tree]:
    """One record for each chosen component that is not bundled."""
    entries = {(kind, choice.name): registry[kind].find(choice.name) for kind, choice in choices}
    return [
        {"kind": kind, "name": name, "package": e.origin.package, "version": e.origin.version, "file": e.origin.file}
        for (kind, name), e in entries.items()
        if not e.origin.bundled
    ]


def plugin_code(records: list[Tree], registry: Registry) -> dict[str, str]:
    """A hash of the source of each component in the `records` of `plugins_used`, by KIND=NAME."""
    origins = {f"{used['kind']}={used['name']}": registry[used["kind"]].find(used["name"]).origin for used in records}
    return {name: code_digest(origin) for name, origin in origins.items()}


def with_same_plugins(data: Tree, records: list[Tree], code: dict[str, str], registry: Registry, owner: str) -> Tree:
    """Stored settings, with each name made to mean the component that it meant when they were stored."""
    names = {(record["kind"], record["name"]): _name_now(record, code, registry, owner) for record in records}

    def renamed(key: str, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        if key in LISTS:
            return {names.get((LISTS[key], name), name): options for name, options in value.items()}
        if "name" in value:
            return {**value, "name": names.get((kind_of(key), value["name"]), value["name"])}
        return {name: renamed(name, item) for name, item in value.items()}

    return {key: renamed(key, value) for key, value in with_bundled_names(data, registry, but=names).items()}


def _name_now(record: Tree, code: dict[str, str], registry: Registry, owner: str) -> str:
    kind, package, version = record["kind"], record["package"], record["version"]
    shelf, bare = registry[kind], record["name"].rpartition(":")[2]
    what, unpackaged = f"{kind}={bare}", record["file"] is not None
    if (entry := shelf.get(f"{package}:{bare}")) is not None:
        saved = code.get(f"{kind}={record['name']}")
        if saved and code_digest(entry.origin) != saved:
            message = f"The code of {what} was edited after {owner} was saved, so the model may give other results."
            if entry.origin.version != version:
                message += f" It was saved with {package} {version}, and {entry.origin.version} is installed."
            warnings.warn(message, PluginWarning, stacklevel=2)
        elif not saved and entry.origin.version != version:
            message = f"{owner} was saved with {package} {version}, and {entry.origin.version} is installed."
            warnings.warn(message, PluginWarning, stacklevel=2)
        return bare if shelf.get(bare) is entry else f"{package}:{bare}"
    if unpackaged and (entry := shelf.get(bare)) is not None and not entry.origin.bundled:  # it has since been packaged
        message = (
            f"{owner} took {what} from {record['file'] or 'a session'}, and now takes it from {entry.origin.package}."
        )
        warnings.warn(message, PluginWarning, stacklevel=2)
        return str(bare)
    if package in registry.failures:
        fix = f"{package} is installed but failed to load: {registry.failures[package]}"
    elif unpackaged:
        fix = (
            f"Pass --plugin {record['file'] or 'FILE.py'}, or call plugformer.register('{kind}', '{bare}', ...) first."
        )
    else:
        fix = f"Install it: pip install {package}=={version}"
    raise CheckpointError(f"{owner} needs {what} from {package}. {fix}")
