"""The numbered folders of `train -m`."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path

from plugformer.identity.runs import significant_overrides
from plugformer.registry.errors import ConfigError
from plugformer.stored.runs import OWNED, RESULT, RUN, read_record
from plugformer.sweeps.running.worker import LAUNCH
from plugformer.utils.storage import remove


def numbered(folder: Path) -> list[Path]:
    places = [place for place in folder.glob("*") if place.name.isdecimal()]
    runs = [place for place in places if (place / RUN).exists() or (place / RESULT).exists()]
    return sorted(runs, key=lambda place: int(place.name))


def places_for(jobs: Sequence[Sequence[str]], folder: Path) -> list[Path]:
    """A job goes back to the folder that has its overrides, wherever it now stands. A new one takes a free number."""
    earlier: dict[frozenset[str], list[Path]] = {}
    for place in (taken := numbered(folder)):
        record = read_record(place / RUN) or read_record(place / RESULT) or {}
        earlier.setdefault(_identity(record.get("overrides", ())), []).append(place)
    free = (place for n in count() if (place := folder / str(n)) not in taken)
    return [found.pop(0) if (found := earlier.get(_identity(job))) else next(free) for job in jobs]


def clear(folder: Path, needed: Sequence[str]) -> None:
    """Remove every earlier job's own files, unless one of the `needed` checkpoints is among them."""
    places = numbered(folder)
    for source in needed:
        if any(Path(source).expanduser().resolve().is_relative_to(place.resolve()) for place in places):
            raise ConfigError(f"out={folder} holds pretrained={source}, which would be lost. Choose another folder.")
    for place in places:
        for name in (*OWNED, ".lock", ".turn", LAUNCH):
            remove(place / name)
        with suppress(OSError):  # it also holds files of the user's
            place.rmdir()


def _identity(overrides: Sequence[str]) -> frozenset[str]:
    return frozenset(significant_overrides(overrides))
