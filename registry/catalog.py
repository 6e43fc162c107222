"""The registry: every component and YAML file, by group and name."""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, Generic, TypeVar

from plugformer.registry.entries import ConfigFile, Entry, Origin
from plugformer.registry.errors import ConfigError, PluginError, PluginWarning, suggest
from plugformer.registry.kinds import KINDS, kind_named
from plugformer.registry.reserved import is_reserved
from plugformer.registry.sources import Code

CONFIG_GROUPS = ("model", "experiment")

Item = TypeVar("Item", Entry, ConfigFile)


class Shelf(Mapping[str, Item], Generic[Item]):
    """The registry of one kind or config group. An item answers to `package:name`, and usually to its bare name.

    When names clash, a bundled item keeps a reserved name, so that installing a package never changes an existing
    experiment. Any other name goes to the plugin, so that upgrading plugformer does not either. A bare name that two
    plugins claim is refused.
    """

    def __init__(self, group: str) -> None:
        self.group = group
        self._claims: dict[str, dict[str, Item]] = {}

    def put(self, item: Item) -> None:
        claims = self._claims.setdefault(item.name, {})
        contested = bool(claims) and item.origin.package not in claims
        claims[item.origin.package] = item
        if contested and (message := self.clash(item.name)):
            warnings.warn(message, PluginWarning, stacklevel=2)

    def clash(self, name: str) -> str | None:
        """The warning about a bare name that a plugin claims and does not get."""
        if len(self._claims.get(name, ())) < 2 or self.displaced(name) is not None:
            return None
        owner = self._owner(name)
        meaning = "is refused" if owner is None else f"means the one from {owner.origin.package}"
        return f"{self._dispute(name)} The bare name {meaning}."

    def remove(self, origin: Origin) -> None:
        kept = {name: {p: i for p, i in its.items() if i.origin != origin} for name, its in self._claims.items()}
        self._claims = {name: claims for name, claims in kept.items() if claims}

    def find(self, name: str, key: str | None = None) -> Item:
        """The item called `name`; `key` is what the user typed before the `=`, for the message."""
        package, _, bare = name.rpartition(":")
        claims = self._claims.get(bare, {})
        if item := claims.get(package) if package else self._owner(bare):
            return item
        problem = f"no {self.group} has that name. {suggest(name, self)}"
        if problem.endswith("."):  # nothing is near
            problem += " One of your own needs its package installed, or --plugin FILE.py."
        raise ConfigError(f"{key or self.group}={name}: {self._dispute(bare) if len(claims) > 1 else problem}")

    def displaced(self, name: str) -> str | None:
        """If a plugin has taken `name` from a bundled item, the name to which that one answers."""
        if (owner := self._owner(name)) is None or owner.origin.bundled:
            return None
        bundled = (item for item in self._claims[name].values() if item.origin.bundled)
        return next((f"{item.origin.package}:{name}" for item in bundled), None)

    def warn_if_displaced(self, name: str) -> None:
        if (bundled := self.displaced(name)) is not None:
            package = self.find(name).origin.package
            message = f"{self.group}={name} means the one from {package}. The bundled one is {self.group}={bundled}."
            warnings.warn(message, PluginWarning, stacklevel=1)

    def __getitem__(self, name: str) -> Item:
        try:
            return self.find(name)
        except ConfigError:
            raise KeyError(name) from None

    def __iter__(self) -> Iterator[str]:
        for name, claims in self._claims.items():
            owner = self._owner(name)
            yield from (name if item is owner else f"{package}:{name}" for package, item in claims.items())

    def __len__(self) -> int:
        return sum(map(len, self._claims.values()))

    def _owner(self, name: str) -> Item | None:
        """The item that the bare name means, if exactly one has a right to it."""
        claims = list(self._claims.get(name, {}).values())
        if len(claims) > 1:
            claims = [item for item in claims if item.origin.bundled == is_reserved(self.group, name)]
        return claims[0] if len(claims) == 1 else None

    def _dispute(self, name: str) -> str:
        packages = list(self._claims[name])
        choices = " or ".join(f"{package}:{name}" for package in packages)
        return f"{' and '.join(packages)} each register the {self.group} '{name}'. Choose one as {choices}."


class Registrar:
    """What a plugin's hook is given. Nothing reaches the registry unless the hook returns."""

    def __init__(self, origin: Origin) -> None:
        self.origin = origin
        self.entries: dict[tuple[str, str], Entry] = {}
        self.configs: list[tuple[str, ConfigFile]] = []

    def add(self, kind: str, name: str, component: type) -> None:
        """Offer the class `component` as `kind=name`."""
        if (kind, name) in self.entries:
            raise PluginError(f"the {kind} '{name}' is registered twice.")
        self.entries[kind, name] = Entry.of(kind_named(kind), name, component, self.origin)

    def add_configs(self, folder: str | PathLike[str]) -> None:
        """Offer `folder/model/*.yaml` as presets and `folder/experiment/*.yaml` as experiments."""
        found = [(group, path) for group in CONFIG_GROUPS for path in sorted(Path(folder, group).glob("*.yaml"))]
        if not found:
            raise PluginError(f"{folder} holds no model/*.yaml or experiment/*.yaml. Are they in the package data?")
        self.configs += [(group, ConfigFile(path.stem, path, self.origin)) for group, path in found]

    def with_code(self, code: Code) -> "Registrar":
        """The same offers, from an origin that holds the plugin's `code`. It is known only once the hook has run."""
        other = Registrar(replace(self.origin, code=code))
        other.entries = {key: replace(entry, origin=other.origin) for key, entry in self.entries.items()}
        other.configs = [(group, replace(config, origin=other.origin)) for group, config in self.configs]
        return other


class Registry:
    """All that plugins have registered. `registry[kind]` holds the components of a kind, by name."""

    def __init__(self) -> None:
        self.components: dict[str, Shelf[Entry]] = {kind: Shelf(kind) for kind in KINDS}
        self.configs: dict[str, Shelf[ConfigFile]] = {group: Shelf(group) for group in CONFIG_GROUPS}
        self.failures: dict[str, str] = {}
        """Why each package that was left out failed."""

    def __getitem__(self, kind: str) -> Shelf[Entry]:
        return self.components[kind_named(kind).name]

    def items(self) -> list[Entry | ConfigFile]:
        return [item for shelf in self._shelves() for item in shelf.values()]

    def notes(self) -> list[str]:
        """The warnings that a process shows once, as it loads its plugins. Every run's record repeats them."""
        left_out = [f"The plugin {package} was left out: {reason}" for package, reason in self.failures.items()]
        clashes = (shelf.clash(name) for shelf in self._shelves() for name in shelf._claims)
        return [f"Warning: {message}" for message in (*left_out, *clashes) if message]

    def remove(self, origin: Origin) -> None:
        """Take out all that a plugin registered."""
        for shelf in self._shelves():
            shelf.remove(origin)

    def _shelves(self) -> list[Shelf[Any]]:
        return [*self.components.values(), *self.configs.values()]

    def accept(self, registrar: Registrar) -> None:
        for entry in registrar.entries.values():
            self[entry.kind.name].put(entry)
        for group, config in registrar.configs:
            self.configs[group].put(config)
