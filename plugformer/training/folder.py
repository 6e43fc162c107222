"""A run's folder: what it records, and whether a job may start or continue in it."""

import json
import shlex
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from datetime import datetime
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from filelock import FileLock, Timeout

from plugformer.accounting import costs
from plugformer.composition.run import RunSpec
from plugformer.composition.spec import Choice, Tree
from plugformer.provenance import plugin_code, plugins_used
from plugformer.registry.errors import CheckpointError, ConfigError, PluginWarning
from plugformer.storage import remove, write_json

if TYPE_CHECKING:
    from plugformer.training.job import Job

RUN, RESULT, RESULT_FORMAT = "run.json", "result.json", 1
CHECKPOINT, BEST, STATE, METRICS, TENSORBOARD = "checkpoint", "best", "state", "metrics.jsonl", "tensorboard"
OWNED = (RESULT, STATE, CHECKPOINT, BEST, METRICS, TENSORBOARD, RUN)

FREE_ON_RESUME = (
    *("data", "device", "precision", "compile", "threads", "parallel", "out", "overwrite", "resume", "eval.every"),
    *("train.accumulate", "train.activation_checkpointing", "train.save_every", "train.tensorboard"),
)
"""Keys that say how or where a run is carried out. The data may move, since its hash stands for it."""


def output_folder(run: RunSpec, command: str) -> Path:
    """`out`, or else a new folder under runs/. One that holds results needs `resume` or `overwrite`."""
    if run.out is None:
        if run.resume:
            raise ConfigError("resume=true needs the folder to continue in. Add out=FOLDER.")
        stamp = Path("runs", f"{command}-{datetime.now():%Y%m%d-%H%M%S}")
        return next(path for n in range(1, 1000) if not (path := Path(f"{stamp}-{n}") if n > 1 else stamp).exists())
    folder = Path(run.out).expanduser()
    _refuse_if_taken(folder, run, (*OWNED, "multirun.yaml"))
    return folder


def describe(job: "Job") -> Tree:
    """What a run records about itself before it starts, as JSON would give it back."""
    run = job.run
    slots = [(kind, choice) for kind, choice in vars(run).items() if isinstance(choice, Choice)]
    plugins = plugins_used([*job.blueprint.spec.choices(), *slots], job.config.registry)
    description = {
        "format": RESULT_FORMAT,
        "overrides": list(job.config.overrides),
        "seed": run.seed,
        "data_hash": job.data_hash,
        "device": job.hardware.device.type,
        "precision": job.hardware.precision,
        "threads": torch.get_num_threads(),
        "ranks": job.ranks.size,
        "versions": {"plugformer": version("plugformer"), "torch": str(torch.__version__)},
        "plugins": plugins,
        "plugin_code": plugin_code(plugins, job.config.registry),
        "lr": job.lr,
        "headline": job.task.headline,
        "metric_names": dict(job.task.metric_names),
        "notes": job.notes,
        "costs": asdict(costs(job.blueprint.outline(), run.train.length, job.hardware.dtype)),
        "transfer": None if job.blueprint.transfer is None else job.blueprint.transfer.to_data(),
        "run": run.to_data(),
        "model": job.blueprint.spec.to_data(),
    }
    return dict(json.loads(json.dumps(description)))


@contextmanager
def claimed(folder: Path, job: "Job") -> Iterator[None]:
    """Hold the folder for this job. Whatever is in it afterwards belongs to the same run, and may be continued."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / ".lock", blocking=False).acquire()
    except Timeout:
        raise ConfigError(f"Another process is training in {folder}. Wait for it, or choose another folder.") from None
    with lock:
        run, description = job.run, describe(job)
        _refuse_if_taken(folder, run, OWNED)
        obstacle = _obstacle(folder, description) if run.resume else "it is to be overwritten"
        if obstacle and run.resume and not run.overwrite:
            stored = read_record(folder / RUN)
            command = "" if stored is None else f"\nIt was started with: {shlex.join(stored['overrides'])}"
            raise ConfigError(
                f"resume=true cannot continue {folder}: {obstacle}. Repeat the run's command, choose another "
                f"folder, or start a new run from its weights with pretrained={folder}.{command}"
            )
        if obstacle:
            _clear(folder, run)
        for leftover in [*folder.glob(".*.partial"), *folder.glob("*/.*.partial")]:
            leftover.unlink()
        if finished_result(folder) is None:
            (folder / RESULT).unlink(missing_ok=True)
            write_json(folder / RUN, description)
        yield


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


def _refuse_if_taken(folder: Path, run: RunSpec, names: tuple[str, ...]) -> None:
    if not (run.overwrite or run.resume) and any((folder / name).exists() for name in names):
        raise ConfigError(
            f"out={folder} already holds results. Choose another folder, add resume=true to continue them, "
            "or add overwrite=true to replace them."
        )


def _obstacle(folder: Path, description: Tree) -> str | None:
    """Why what is in the folder is not this job's own work."""
    if (stored := read_record(folder / RUN)) is None:
        foreign = any((folder / name).exists() for name in OWNED if name != RESULT) or finished_result(folder)
        return f"it has no {RUN}" if foreign else None
    if stored.get("data_hash") != description["data_hash"]:
        return "the data has changed"
    before, now = ({**_flat(record["run"]), **_flat(record["model"])} for record in (stored, description))
    changes = [
        f"{key.removesuffix('.name')} was {before[key]} and is now {value}"
        for key, value in now.items()
        if before.get(key, value) != value and not {key, key.partition(".")[0]} & set(FREE_ON_RESUME)
    ]
    if not changes and stored["model"] != description["model"]:
        return "the model has changed"
    code = stored.get("plugin_code", {})
    changes += [
        f"the code of {n} has changed" for n, new in description["plugin_code"].items() if code.get(n, new) != new
    ]
    if not changes and stored["versions"] != description["versions"]:
        message = f"{folder} was started with other versions: {stored['versions']}."
        warnings.warn(message, PluginWarning, stacklevel=2)
    return "; ".join(changes[:3]) or None


def _flat(tree: Tree, prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= _flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def _clear(folder: Path, run: RunSpec) -> None:
    """Remove a run's own files, and nothing else. `run.json` goes last, so that half a clearing is still refused."""
    places = [folder.resolve(), (folder / CHECKPOINT).resolve(), (folder / BEST).resolve()]
    if run.pretrained is not None and Path(run.pretrained).expanduser().resolve() in places:
        raise ConfigError(
            f"out={folder} holds pretrained={run.pretrained}, which would be lost. Choose another folder."
        )
    for name in OWNED:
        remove(folder / name)
