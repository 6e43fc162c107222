"""Claiming a folder for a job: what the job records there, and whether it may continue what it finds."""

import json
import shlex
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from plugformer.analysis.costs import costs
from plugformer.checkpoints.provenance import plugin_code, plugins_used
from plugformer.composition.run import LENGTH_KEYS, RUN_KEYS, RunSpec, with_added_keys
from plugformer.composition.spec import Tree
from plugformer.composition.stored import with_added_options
from plugformer.registry.discovery import installed
from plugformer.registry.errors import ConfigError, PluginWarning
from plugformer.training.extension import can_extend, extend
from plugformer.training.folder import (
    BEFORE_EXTENSION,
    BEST,
    CHECKPOINT,
    OWNED,
    RESULT,
    RESULT_FORMAT,
    RUN,
    finished_result,
    read_record,
    refuse_if_taken,
)
from plugformer.training.identities import metric_identities
from plugformer.training.job import Job
from plugformer.training.timing import crowded
from plugformer.utils.storage import remove, write_json

FREE_ON_RESUME = (
    *("data", "device", "precision", "compile", "threads", "parallel", "out", "overwrite", "resume", "eval.every"),
    *("train.accumulate", "train.activation_checkpointing", "train.save_every", "train.tensorboard", "deterministic"),
    *("train.diagnostics", "train.extendable", "callbacks", "eval.harness_path"),
)
"""Keys that say how or where a run is carried out. The data may move, since its hash stands for it."""
HARNESS_KEYS = tuple(key for key in RUN_KEYS if key.startswith("eval.harness"))
"""They matter only once the final model has been scored."""


def describe(job: Job) -> Tree:
    """What a run records about itself before it starts, as JSON would give it back."""
    run = job.run
    plugins = plugins_used([*job.blueprint.spec.choices(), *run.choices()], job.config.registry)
    description = {
        "format": RESULT_FORMAT,
        "overrides": list(job.config.overrides),
        "seed": run.seed,
        "data_hash": job.data_hash,
        "device": job.hardware.device.type,
        "precision": job.hardware.precision,
        "threads": torch.get_num_threads(),
        "runs_at_once": job.runs_at_once,
        **({"crowded": True} if crowded(job) else {}),
        "ranks": job.ranks.size,
        "versions": {"plugformer": version("plugformer"), "torch": str(torch.__version__)},
        "plugins": plugins,
        "plugin_code": plugin_code(plugins, job.config.registry),
        "lr": job.lr,
        "headline": job.headline,
        "metric_names": dict(job.task.metric_names),
        **({"harness_metrics": dict(job.harness_metrics)} if job.harness else {}),
        "metric_identities": metric_identities(job),
        "notes": job.notes,
        "earlier_runs": job.earlier_runs,
        **({"migrated": True} if job.migrated else {}),
        "costs": asdict(costs(job.blueprint.outline(), run.train.length, job.hardware.dtype)),
        "transfer": None if job.blueprint.transfer is None else job.blueprint.transfer.to_data(),
        "run": run.to_data(),
        "model": job.blueprint.spec.to_data(),
    }
    return dict(json.loads(json.dumps(description)))


@contextmanager
def claimed(folder: Path, job: Job) -> Iterator[None]:
    """Hold the folder for this job. Whatever is in it afterwards belongs to the same run, and may be continued."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / ".lock", blocking=False).acquire()
    except Timeout:
        raise ConfigError(f"Another process is training in {folder}. Wait for it, or choose another folder.") from None
    with lock:
        run, description = job.run, describe(job)
        refuse_if_taken(folder, run, OWNED)
        stored = read_record(folder / RUN) if run.resume else None
        extends = stored is not None and can_extend(folder, stored, job)
        obstacle = obstacle_to(folder, description, extends) if run.resume else "it is to be overwritten"
        if obstacle and run.resume and not run.overwrite:
            command = "" if stored is None else f"\nIt was started with: {shlex.join(stored['overrides'])}"
            if obstacle.startswith("train.steps"):
                command += "\nA run takes more steps only if it had train.extendable=true, and has reached its decay."
            raise ConfigError(
                f"resume=true cannot continue {folder}: {obstacle}. Repeat the run's command, choose another "
                f"folder, or start a new run from its weights with pretrained={folder}.{command}"
            )
        if obstacle:
            _clear(folder, run)
        elif stored is not None and extends:
            extend(folder, stored, job)
        for leftover in [*folder.glob(".*.partial"), *folder.glob("*/.*.partial")]:
            leftover.unlink()
        if finished_result(folder) is None:
            (folder / RESULT).unlink(missing_ok=True)
            write_json(folder / RUN, description)
        yield


def obstacle_to(folder: Path, description: Tree, extends: bool = False) -> str | None:
    """Why what is in the folder is not this job's own work. If it `extends` that run, the steps may differ."""
    if (stored := read_record(folder / RUN)) is None:
        foreign = any((folder / name).exists() for name in OWNED if name != RESULT) or finished_result(folder)
        return f"it has no {RUN}" if foreign else None
    if stored.get("data_hash") != description["data_hash"]:
        return "the data has changed"
    stored = stored | {"model": with_added_options(stored["model"], installed()), "run": with_added_keys(stored["run"])}
    unscored = extends or finished_result(folder) is None
    free = {*FREE_ON_RESUME, *LENGTH_KEYS * extends, *HARNESS_KEYS * unscored}
    before, now = ({**_flat(record["run"]), **_flat(record["model"])} for record in (stored, description))
    changes = [
        f"{key.removesuffix('.name')} was {before[key]} and is now {value}"
        for key, value in now.items()
        if before.get(key, value) != value and not {key, key.partition(".")[0]} & free
    ]
    if not changes and stored["model"] != description["model"]:
        return "the model has changed"
    if not (changes or unscored) and _harness_rows(stored) != _harness_rows(description):
        return "the tasks of eval.harness have changed"
    code = stored.get("plugin_code", {})
    changes += [
        f"the code of {n} has changed" for n, new in description["plugin_code"].items() if code.get(n, new) != new
    ]
    if not changes and stored["versions"] != description["versions"]:
        message = f"{folder} was started with other versions: {stored['versions']}."
        warnings.warn(message, PluginWarning, stacklevel=2)
    return "; ".join(changes[:3]) or None


def _harness_rows(record: Tree) -> list[Any]:
    return [record["metric_identities"][name] for name in record.get("harness_metrics", ())]


def _flat(tree: Tree, prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= _flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def _clear(folder: Path, run: RunSpec) -> None:
    """Remove a run's own files, and nothing else. `run.json` goes last, so that half a clearing is still refused."""
    places = [folder.resolve(), (folder / CHECKPOINT).resolve(), (folder / BEST).resolve()]
    source = None if run.pretrained is None else Path(run.pretrained).expanduser().resolve()
    if source is not None and (source in places or source.is_relative_to((folder / BEFORE_EXTENSION).resolve())):
        raise ConfigError(
            f"out={folder} holds pretrained={run.pretrained}, which would be lost. Choose another folder."
        )
    for name in OWNED:
        remove(folder / name)
