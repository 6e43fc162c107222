"""Image folders."""

from pathlib import Path

from PIL import Image

from plugformer.data.readers.files import files_under
from plugformer.data.readers.splits import FileExamples
from plugformer.registry.contracts.data import Example
from plugformer.registry.errors import ConfigError, InputError


class ImageFolder(FileExamples):
    """A folder with one sub-folder of images for each class."""

    def read(self, path: Path, fields: tuple[str, ...]) -> list[Example]:
        if fields != ("image", "label"):
            raise ConfigError(
                f"data=images gives labelled images, and the task needs: {', '.join(fields)}. Use task=image."
            )
        if not path.is_dir():
            raise InputError(f"{path} is not a folder. Give one that holds a sub-folder of images for each class.")
        suffixes = {suffix for suffix, kind in Image.registered_extensions().items() if kind in Image.OPEN}
        files = files_under(path)
        images = [file for file in files if file.suffix.lower() in suffixes]
        for file in images:
            folders = file.relative_to(path).parts[:-1]
            if not folders:
                raise InputError(f"{file} has no class. Move it into a sub-folder that is named after its class.")
            if len(folders) > 1 and folders[0].lower() in ("train", "training"):
                raise InputError(
                    f"{path} holds splits, not classes. Use data.path={path / folders[0]}, and data.validation_path "
                    "for the held-out split."
                )
        if len(files) > len(images):
            self.notes.append(f"{path}: skipped {len(files) - len(images):,} file(s) that are not images.")
        return [Example((file, file.relative_to(path).parts[0]), str(file)) for file in images]
