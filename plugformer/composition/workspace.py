"""What a command brings besides its overrides: config folders and loose plugin files."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from plugformer.composition.config import Config, configure
from plugformer.composition.files import Files
from plugformer.composition.spec import Tree
from plugformer.registry.discovery import installed, load_file
from plugformer.registry.errors import ConfigError


@dataclass(frozen=True)
class Workspace:
    """It holds only absolute paths and data, so a launcher can send it to a worker, which then finds the same parts."""

    folders: tuple[Path, ...] = ()
    plugins: tuple[Path, ...] = ()
    _composed: dict[tuple[str, ...], Any] = field(default_factory=dict, compare=False, repr=False)

    def files(self) -> Files:
        for folder in self.folders:
            if not folder.is_dir():
                raise ConfigError(f"--config-dir {folder}: there is no such folder.")
        for plugin in self.plugins:
            load_file(plugin)
        return Files(installed(), self.folders)

    def configure(self, overrides: Sequence[str]) -> Config:
        return configure(overrides, self.folders, self.files().registry, self.compose)

    def compose(self, selections: Sequence[str]) -> Tree:
        """Hydra takes a quarter of a second, so a command composes each choice of files once for all its runs."""
        if (key := tuple(selections)) not in self._composed:
            self._composed[key] = OmegaConf.to_container(self.files().compose(selections))
        return deepcopy(dict(self._composed[key]))
