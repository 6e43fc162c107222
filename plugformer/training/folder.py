"""A run's folder: where it lies, the names of its files, and reading them."""

import json
from datetime import datetime
from pathlib import Path

from plugformer.composition.run import RunSpec
from plugformer.composition.spec import Tree
from plugformer.registry.errors import CheckpointError, ConfigError

RUN, RESULT, RESULT_FORMAT = "run.json", "result.json", 1
CHECKPOINT, BEST, STATE, METRICS, TENSORBOARD = "checkpoint", "best", "state", "metrics.jsonl", "tensorboard"
OWNED = (RESULT, STATE, CHECKPOINT, BEST, METRICS, TENSORBOARD, RUN)


def output_folder(run: RunSpec, command: str) -> Path:
    """`out`, or else a new folder under runs/. One that holds results needs `resume` or `overwrite`."""
    if run.out is None:
        if run.resume:
            raise ConfigError("resume=true needs the folder to continue in. Add out=FOLDER.")
        stamp = Path("runs", f"{command}-{datetime.now():%Y%m%d-%H%M%S}")
        return next(path for n in range(1, 1000) if not (path := Path(f"{stamp}-{n}") if n > 1 else stamp).exists())
    folder = Path(run.out).expanduser()
    refuse_if_taken(folder, run, (*OWNED, "multirun.yaml"))
    return folder


def finished_result(folder: Path) -> Tree | None:
    """The result of a run that has nothing left to do."""
    result = read_record(folder / RESULT)
    return result if result is not None and result.get("status") in ("completed", "diverged") else None


def read_record(path: Path) -> Tree | None:
    try:
        return dict(json.loads(path.read_text("utf-8-sig")))
    except FileNotFoundError:
        return None
    except (ValueError, TypeError) as error:
        raise CheckpointError(
            f"{path} is damaged: {error}. Use overwrite=true without resume to start again."
        ) from None


def refuse_if_taken(folder: Path, run: RunSpec, names: tuple[str, ...]) -> None:
    if not (run.overwrite or run.resume) and any((folder / name).exists() for name in names):
        raise ConfigError(
            f"out={folder} already holds results. Choose another folder, add resume=true to continue them, "
            "or add overwrite=true to replace them."
        )
