"""How far each run has come. Workers write it to files, which the sweep can read wherever they run."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from plugformer.utils.storage import write_text


@dataclass(frozen=True)
class ProgressFiles:
    folder: Path

    @classmethod
    @contextmanager
    def within(cls, sweep: Path) -> Iterator["ProgressFiles"]:
        """In a hidden folder of the sweep's, for as long as it runs."""
        sweep.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".progress-", dir=sweep.resolve(), ignore_cleanup_errors=True) as scratch:
            yield cls(Path(scratch))

    def post(self, index: int, fraction: float) -> None:
        with suppress(OSError):  # the sweep that was watching may be gone
            (self.folder / f"{index}.running").write_text(str(fraction), "utf-8")

    def finish(self, index: int, error: str = "") -> None:
        with suppress(OSError):
            if self.folder.is_dir():
                write_text(self.folder / f"{index}.finished", error)
                (self.folder / f"{index}.running").unlink()

    def running(self) -> dict[int, float]:
        """The fraction done of each cell that has started and not finished."""
        fractions = {}
        for path in self.folder.glob("*.running"):
            with suppress(FileNotFoundError, PermissionError):  # Windows raises the second during a deletion
                fractions[int(path.stem)] = float(path.read_text("utf-8") or 0)
        return fractions

    def finished(self) -> set[int]:
        return {int(path.stem) for path in self.folder.glob("*.finished")}

    def error(self, index: int) -> str:
        return (self.folder / f"{index}.finished").read_text("utf-8")
