"""What a command brings besides its overrides: config folders and loose plugin files."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from plugformer.composition.config import Config, configure
from plugformer.composition.files import Files
from plugformer.registry.discovery import installed, load_file
from plugformer.registry.errors import ConfigError


@dataclass(frozen=True)
class Workspace:
    """It holds only absolute paths, so a launcher can send it to a worker, which then finds the same parts."""

    folders: tuple[Path, ...] = ()
    plugins: tuple[Path, ...] = ()

    def files(self) -> Files:
        for folder in self.folders:
            if not folder.is_dir():
                raise ConfigError(f"--config-dir {folder}: there is no such folder.")
        for plugin in self.plugins:
            load_file(plugin)
        return Files(installed(), self.folders)

    def configure(self, overrides: Sequence[str]) -> Config:
        return configure(overrides, self.folders, self.files().registry)
