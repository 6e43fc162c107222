"""A run's folder: where it lies, the names of its files, and reading them."""

import json
from datetime import datetime
from pathlib import Path
from typing import Any

from plugformer.composition.run import RunSpec
from plugformer.composition.spec import Tree
from plugformer.registry.errors import CheckpointError, ConfigError

RUN, RESULT, RESULT_FORMAT = "run.json", "result.json", 1
CHECKPOINT, BEST, STATE, METRICS, TENSORBOARD = "checkpoint", "best", "state", "metrics.jsonl", "tensorboard"
BEFORE_DECAY, BEFORE_EXTENSION = "before-decay", "before-extension"
OWNED = (RESULT, STATE, CHECKPOINT, BEST, METRICS, TENSORBOARD, BEFORE_DECAY, BEFORE_EXTENSION, RUN)
Number = int | float
SHAPES: dict[str, Any] = {
    **dict.fromkeys(("status", "data_hash", "device", "precision"), str),
    **dict.fromkeys(("seed", "steps", "tokens", "flops", "parameters", "seconds"), Number),
    **dict.fromkeys(("tokens_per_second", "peak_memory_bytes"), Number | None),
    **dict.fromkeys(("metrics", "metric_names", "metric_identities", "costs", "versions", "plugin_code"), dict),
    "overrides": [str],
    "notes": [str],
    "error": str | None,
    "curve": [(Number, Number)],
    "spent": [(Number, Number, Number)],
    "grad_norms": [(Number, Number)],
    "diagnostics": [{"layer": str, "quantity": str, "curve": [(Number, Number)]}],
    "validations": [{"step": Number, "val_loss": Number}],
    "model": {"vocab_size": int},
    "run": {
        "task": {"name": str},
        "data": dict | None,
        "tokenizer": {"name": str},
        "pretrained": str | None,
        "train": {"length": int},
        "eval": {"lengths": [int]},
    },
}
"""What the fields of `run.json` and `result.json` must look like, in the notation of `_fits`."""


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
        return parse_record(path)
    except FileNotFoundError:
        return None
    except ValueError as error:
        raise CheckpointError(
            f"{path} is damaged: {error}. Use overwrite=true without resume to start again."
        ) from None


def parse_record(path: Path) -> Tree:
    """One of a run's JSON files. Raises ValueError if a field is not of the shape that its readers expect."""
    try:
        record = json.loads(path.read_text("utf-8-sig"))
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(record, dict):
        raise ValueError("it does not hold an object")
    for key, shape in SHAPES.items():
        if key in record and not _fits(record[key], shape):
            raise ValueError(f"its '{key}' is {json.dumps(record[key])[:40]}")
    return record


def _fits(value: Any, shape: Any) -> bool:
    """A shape is a type, [the shape of every item], a tuple with that of each item, or a dict of required keys."""
    if isinstance(shape, dict):
        return isinstance(value, dict) and all(key in value and _fits(value[key], its) for key, its in shape.items())
    if isinstance(shape, list):
        return isinstance(value, list) and all(_fits(item, shape[0]) for item in value)
    if isinstance(shape, tuple):
        return isinstance(value, list) and len(value) == len(shape) and all(map(_fits, value, shape))
    return isinstance(value, shape)


def refuse_if_taken(folder: Path, run: RunSpec, names: tuple[str, ...]) -> None:
    if not (run.overwrite or run.resume) and any((folder / name).exists() for name in names):
        raise ConfigError(
            f"out={folder} already holds results. Choose another folder, add resume=true to continue them, "
            "or add overwrite=true to replace them."
        )
