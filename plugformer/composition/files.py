"""Composing YAML files with Hydra, without disturbing a Hydra application that may be running around us."""

import copy
import re
import threading
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import yaml
from hydra import compose, initialize_config_dir, initialize_config_module
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.core.utils import JobRuntime
from hydra.errors import HydraException
from hydra.version import VersionBase
from omegaconf import DictConfig, OmegaConf
from omegaconf.basecontainer import BaseContainer
from omegaconf.errors import OmegaConfBaseException

from plugformer.composition.expansion import check_yaml
from plugformer.composition.overrides import as_text, parse, quoted
from plugformer.composition.run import RUN_KEYS
from plugformer.composition.spec import kind_of
from plugformer.registry.catalog import CONFIG_GROUPS, Registry
from plugformer.registry.entries import ConfigFile, Entry
from plugformer.registry.errors import ConfigError, suggest
from plugformer.registry.extras import require
from plugformer.registry.kinds import KINDS
from plugformer.registry.reserved import is_reserved

CONFIG_MODULE, PRIMARY, HYDRA_VERSION = "plugformer.conf", "plugformer", "1.3"
SLOTS = (*(kind.name for kind in KINDS.values() if kind.part_of and not kind.listed_as), "cross_attention")
"""The config groups that the registry fills."""
LAUNCHERS = ("joblib", "submitit_local", "submitit_slurm")
"""The Hydra launchers that the `launchers` extra installs."""
HYDRAS_FOLDERS = ("hydra.sweep.dir", "hydra.run.dir")

_lock = threading.RLock()


@dataclass(frozen=True)
class Files:
    """The YAML within reach: bundled, from plugins, and in the user's `--config-dir` folders."""

    registry: Registry
    folders: tuple[Path, ...] = ()
    config_name: str | None = None
    """The user's own primary config."""

    def own(self, group: str) -> list[str]:
        """The names of the user's files in a group."""
        paths = (path.relative_to(top / group) for top in self.folders for path in (top / group).rglob("*.yaml"))
        return sorted({path.with_suffix("").as_posix() for path in paths})

    def names(self, key: str) -> list[str]:
        """What `key` may be set to by name."""
        return [*self._shelf(key), *self.own(key)]

    def as_typed(self, text: str) -> str:
        """An override in which a key that takes only text, such as a path, is not given a number."""
        if (key := parse(text).key_or_group) == "hydra.mode":
            return re.sub("(?<==).*", lambda mode: mode[0].upper(), text)
        slot, _, name = key.rpartition(".")
        if (slot := slot.rpartition(".")[2]) in SLOTS:
            options = [entry.options[name] for entry in self.registry[kind_of(slot)].values() if name in entry.options]
        else:
            options = [RUN_KEYS[key]] if key in RUN_KEYS else []
        only_text = key in HYDRAS_FOLDERS or (options and all(option.is_text for option in options))
        return as_text(text) if only_text and "=" in text else text

    def selects(self, text: str) -> bool:
        """Whether an override picks a file, or is Hydra's own, as opposed to setting a value."""
        override = parse(text)
        key = override.key_or_group
        if key in CONFIG_GROUPS or override.is_hydra_override():
            return True
        return not override.is_sweep_override() and str(override.value()) in self.own(key)

    def selection(self, text: str) -> str:
        """A selecting override as Hydra wants it, once it is known to name exactly one file."""
        override = parse(text)
        group, name = override.key_or_group, override.value()
        if group == "hydra/launcher" and name in LAUNCHERS:
            require(f"hydra_plugins.hydra_{str(name).partition('_')[0]}_launcher", "launchers", text)
        if override.is_hydra_override() or override.is_sweep_override() or override.is_delete() or name is None:
            return text
        if (known := self.names(group).count(str(name))) > 1 and not self._gives_way(group, str(name)):
            raise ConfigError(f"{text} names both a file of yours and a registered {group}. Rename the file.")
        if not known:
            if Path("conf", group, f"{name}.yaml").is_file():
                raise ConfigError(f"{text}: conf/{group}/{name}.yaml is not read unasked. Add --config-dir conf.")
            if group in CONFIG_GROUPS and not self.own(group):
                self.registry.configs[group].find(str(name))
            raise ConfigError(f"{text}: no {group} has that name. {suggest(name, self.names(group))}")
        if group in CONFIG_GROUPS:
            self.registry.configs[group].warn_if_displaced(str(name))
        listed = group in self._groups_in_defaults
        return f"{'' if listed else '+'}{group}={override.get_value_element_as_str()}"

    def is_bundled(self, group: str, name: str) -> bool:
        """Whether `group=name` means a preset or a component that comes with plugformer."""
        item = self._shelf(group).get(name)
        return item is not None and item.origin.bundled and name not in self.own(group)

    def compose(self, selections: Sequence[str]) -> DictConfig:
        with self.own_hydra():
            if self.config_name is None:
                initialize_config_module(CONFIG_MODULE, PRIMARY, version_base=HYDRA_VERSION)
            else:
                initialize_config_dir(self.primary_path, PRIMARY, version_base=HYDRA_VERSION)
            overrides = [self.search_path(), *map(self.selection, selections)]
            return compose(self.config_name or PRIMARY, overrides, return_hydra_config=True)

    @property
    def primary_path(self) -> str:
        """Hydra looks for the primary config in this one place, and for all others along `search_path` too."""
        own = (folder for folder in self.folders if self.config_name and (folder / f"{self.config_name}.yaml").exists())
        return str(next(own, f"pkg://{CONFIG_MODULE}"))

    @cached_property
    def _groups_in_defaults(self) -> Container[str]:
        """The groups in the primary config's defaults list. Hydra needs a `+` to select from any other."""
        if self.config_name is None:
            return (*SLOTS, *CONFIG_GROUPS)
        return set(self.compose([]).hydra.runtime.choices)

    def search_path(self) -> str:
        """Hydra takes the first file of a name, so bundled presets outside `CONFIG_MODULE` give way to all others."""
        files = [file for shelf in self.registry.configs.values() for file in shelf.values()]
        folders = [*self.folders, *(file.path.parent.parent for file in sorted(files, key=lambda f: f.origin.bundled))]
        places = [*[f"pkg://{CONFIG_MODULE}"] * bool(self.config_name), *(f"file://{folder}" for folder in folders)]
        return f"hydra.searchpath=[{','.join(map(quoted, dict.fromkeys(places)))}]"

    @contextmanager
    def own_hydra(self, groups: bool = True) -> Iterator[None]:
        """Hydra keeps its state in singletons. Lend them to us, filled from the registry, and then hand them back."""
        with _lock:
            Plugins.instance()  # launchers add their configs to the store once, and both sides need them
            store, runtime = ConfigStore.instance(), JobRuntime()
            lent: list[tuple[Any, str, Any]] = [
                (store, "repo", {k: copy.copy(v) for k, v in store.repo.items() if k == "hydra" or k.startswith("_")}),
                (GlobalHydra.instance(), "hydra", None),
                (runtime, "conf", OmegaConf.create()),
                (VersionBase.instance(), "version_base", None),
                (BaseContainer, "_resolvers", dict(BaseContainer._resolvers)),  # Hydra replaces `now` and others
                (OmegaConf, "load", partial(_load_checked, OmegaConf.load)),
            ]
            theirs = [getattr(owner, name) for owner, name, _ in lent]
            try:
                for owner, name, value in lent:
                    setattr(owner, name, value)
                if groups:
                    self._fill(store)
                yield
            except RecursionError:
                raise ConfigError(
                    "The config has no end: a file includes itself in its defaults, or ${...} is nested too deeply."
                ) from None
            except (HydraException, OmegaConfBaseException, yaml.YAMLError, UnicodeDecodeError) as error:
                raise ConfigError(str(error).partition("\nConfig search path")[0].strip() or repr(error)) from None
            finally:
                for (owner, name, _), value in zip(lent, theirs, strict=True):
                    setattr(owner, name, value)

    def _shelf(self, key: str) -> Mapping[str, Entry | ConfigFile]:
        slot = key.removesuffix(".name").rpartition(".")[2]
        return self.registry[kind_of(slot)] if slot in SLOTS else self.registry.configs.get(key, {})

    def _gives_way(self, group: str, name: str) -> bool:
        """Whether a registered name leaves room for a user's file of that name."""
        return self._shelf(group)[name].origin.bundled and not is_reserved(kind_of(group.rpartition(".")[2]), name)

    def _fill(self, store: ConfigStore) -> None:
        for slot in SLOTS:
            for name in self.registry[kind_of(slot)]:
                store.store(name, {"name": name}, group=slot)
        for group, shelf in self.registry.configs.items():
            for name, file in shelf.items():
                if ":" in name:  # a disputed name has no file of its own on the search path
                    package = "_global_" if group == "experiment" else None
                    store.store(name, OmegaConf.load(file.path), group=group, package=package)


def _load_checked(load: Callable[[Any], Any], file: Any) -> Any:
    """Stands in for `OmegaConf.load`, through which Hydra reads YAML, to refuse a file that is too deep or large."""
    if isinstance(file, str | Path):
        with Path(file).open(encoding="utf-8") as opened:
            check_yaml(opened)
    elif file.seekable():
        check_yaml(file)
        file.seek(0)
    return load(file)
