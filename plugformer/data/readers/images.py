"""Image folders."""

from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from plugformer.data.readers.files import files_under
from plugformer.data.readers.split_names import split_named
from plugformer.data.readers.splits import FileExamples, Side
from plugformer.registry.contracts.data import Example
from plugformer.registry.errors import ConfigError, InputError


class ImageFolder(FileExamples):
    """A folder with one sub-folder of images for each class, or with such a folder for each split."""

    def files(self, path: Path) -> list[Path]:
        suffixes = {suffix for suffix, kind in Image.registered_extensions().items() if kind in Image.OPEN}
        files = files_under(path)
        images = [file for file in files if file.suffix.lower() in suffixes]
        if len(files) > len(images):
            self.notes.append(f"{path}: skipped {len(files) - len(images):,} file(s) that are not images.")
        return images

    def split_naming_parts(self, file: Path) -> Sequence[str]:
        """An image's only folder is its class, even if that is called "train" or "valid"."""
        return file.parts[:-1] if len(file.parts) > 2 else ()

    def read(self, side: Side, fields: tuple[str, ...]) -> list[Example]:
        if fields != ("image", "label"):
            raise ConfigError(
                f"data=images gives labelled images, and the task needs: {', '.join(fields)}. Use task=image."
            )
        if not side.path.is_dir():
            raise InputError(f"{side.path} is not a folder. Give one that holds a sub-folder of images for each class.")
        return [Example((file, self._label(file, side)), str(file)) for file in side.files]

    def _label(self, file: Path, side: Side) -> str:
        """The outermost folder that is not the split's."""
        folders = file.relative_to(side.path).parts[:-1]
        if not folders:
            raise InputError(f"{file} has no class. Move it into a sub-folder that is named after its class.")
        if side.split is not None:
            return folders[1] if split_named(folders[0]) == side.split else folders[0]
        if len(folders) > 1 and folders[0].lower() in ("train", "training"):
            raise InputError(
                f"{side.path} holds splits, not classes, and none is named for validation. Use "
                f"data.path={side.path / folders[0]}, and data.validation_path for the held-out split."
            )
        return folders[0]
