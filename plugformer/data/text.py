"""Running text."""

from pathlib import Path
from typing import Annotated

from plugformer.registry.contracts.training import TextData
from plugformer.registry.errors import InputError
from plugformer.registry.options import Bounds

LARGEST_FILE = 512 * 2**20

Part = Annotated[float, Bounds(above=0, below=1)]


def read_text(path: str | Path, key: str) -> str:
    """A UTF-8 file, with any line ends as newlines and without a byte-order mark. `key` names it in messages."""
    path = Path(path).expanduser()
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = "" if path.stat().st_size > LARGEST_FILE else file.read(LARGEST_FILE + 1)
        if max(len(text), path.stat().st_size) > LARGEST_FILE:
            raise InputError(f"{key}{path} is larger than the limit of {LARGEST_FILE // 2**20} MiB.")
    except UnicodeDecodeError as error:
        raise InputError(f"{key}{path} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from None
    except OSError as error:
        raise InputError(f"{key}{path} cannot be read: {error.strerror}.") from None
    return text


def split(text: str, validation: float) -> tuple[str, str]:
    cut = int(len(text) * (1 - validation))
    return text[:cut], text[cut:]


class TextFile(TextData):
    """A UTF-8 text file, whose last `validation` share is held out."""

    def __init__(self, *, path: str, validation: Part = 0.1) -> None:
        self.path, self.validation = path, validation

    def texts(self) -> tuple[str, str]:
        return split(read_text(self.path, "data.path="), self.validation)


class LanguageReference(TextData):
    """The language reference that ships with Python: about 0.4 MB of English, which varies with Python's version."""

    def __init__(self, *, validation: Part = 0.1) -> None:
        self.validation = validation

    def texts(self) -> tuple[str, str]:
        from pydoc_data.topics import topics

        # Topics quote each other at length. A paragraph is kept once, so that none is in both splits.
        paragraphs = dict.fromkeys(p.strip("\n") for name in sorted(topics) for p in topics[name].split("\n\n"))
        return split("\n\n".join(paragraphs), self.validation)
