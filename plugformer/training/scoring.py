"""The job behind `plugformer eval`: what to score a trained model on, where the command does not say."""

from dataclasses import replace
from pathlib import Path

from plugformer.components.skeleton.model import Model
from plugformer.composition.config import Config
from plugformer.composition.overrides import merged
from plugformer.composition.spec import Tree
from plugformer.models import open_pretrained, plan_model
from plugformer.registry.errors import ConfigError
from plugformer.training.folder import BEST, CHECKPOINT, RUN, read_record
from plugformer.training.job import Job

KEYS = ("pretrained", "task", "data", "train", "eval", "device", "precision", "threads")
SECTIONS = {"train": ("length", "batch_size"), "eval": ("lengths",)}
LONGEST, TOKENS_PER_PASS = 1024, 4096


def scoring_job(config: Config, file: str | None = None) -> tuple[Job, list[str]]:
    """The job, and notes. Data that is named is scored whole; with none, a run's own validation split is."""
    config.for_model("eval", *KEYS)
    for section, keys in SECTIONS.items():
        if isinstance(given := config.typed.get(section), dict) and (idle := given.keys() - set(keys)):
            raise ConfigError(f"{section}.{min(idle)} would do nothing in eval. Leave it out.")
    checkpoint = open_pretrained(_only(config, "pretrained"))
    if checkpoint is None:
        raise ConfigError("eval needs a trained model. Add pretrained=FOLDER, or pretrained=HUB_ID.")
    original = plan_model(_only(config), checkpoint).outline()
    record = _run_record(Path(checkpoint.source).expanduser())
    if record is not None and _name(config, "task") not in (None, record["run"]["task"]["name"]):
        record = None
    past = {} if record is None else record["run"]
    defaults: Tree = {"task": past.get("task") or {"name": _name(config, "task") or _task_for(original)}}
    task = config.registry["task"].find(defaults["task"]["name"])
    if "tokenizer" in task.needs and checkpoint.tokenizer is None:
        raise ConfigError(f"{checkpoint.source} has no tokenizer, so it cannot be scored on text.")
    if "length" in task.needs:
        length = past["train"]["length"] if past else min(LONGEST, original.spec.max_length)
        defaults["train"] = {"length": length, "batch_size": max(1, TOKENS_PER_PASS // length)}
    if file is not None:
        if "data" not in task.needs or "path" in _options(config, "data"):
            raise ConfigError(f"--input {file} would do nothing beside data.path, or a task that makes its own data.")
        config = replace(config, typed=merged([config.typed, {"data": {"path": file}}]))
    if config.given("data"):
        defaults["data"] = _whole(config, task.cls.file_data)
    elif "data" in task.needs:
        if not past:
            raise ConfigError("eval needs data to score. Add --input FILE, or data=NAME with its options.")
        defaults["data"] = past["data"]
    experiment = merged([defaults, config.experiment, {"train": {"steps": 0, "accumulate": 1}}])
    job = Job.prepare(replace(config, experiment=experiment))
    _check_trained(job, original)
    changed = not config.given("data") and record is not None and record["data_hash"] != job.data_hash
    return job, [*job.notes, *(["The data has changed since this model was trained."] if changed else [])]


def _whole(config: Config, usual: str) -> Tree:
    """The source that reads the user's files, with all of them held out unless a split was asked for."""
    given = _options(config, "data")
    name = _name(config, "data") or ("jsonl" if str(given.get("path")).lower().endswith(".jsonl") else usual)
    source = config.registry["data"].find(name)
    whole = source.required and "validation" in source.options and not any(k.startswith("validation") for k in given)
    return {"name": name, "validation": 1.0} if whole else {"name": name}


def _only(config: Config, *keys: str) -> Config:
    experiment, typed = ({key: layer[key] for key in keys if key in layer} for layer in config.layers)
    return replace(config, experiment=experiment, typed=typed)


def _options(config: Config, slot: str) -> Tree:
    value = merged(config.layers).get(slot) or {}
    return value if isinstance(value, dict) else {"name": value}


def _name(config: Config, slot: str) -> str | None:
    return None if (name := _options(config, slot).get("name")) is None else str(name)


def _run_record(source: Path) -> Tree | None:
    folder = source.parent if source.name in (CHECKPOINT, BEST) else source
    return read_record(folder / RUN) if folder.is_dir() else None


def _task_for(model: Model) -> str:
    if model.embedding.image_format is not None:
        return "image"
    if model.head.labels:
        return "classify" if model.head.pools else "tag"
    if model.head.pools:
        return "similarity"
    return "seq2seq" if model.reads_source else "lm" if model.causal else "mlm"


def _check_trained(job: Job, original: Model) -> None:
    """A score from a head that was never trained for these outputs would look like any other."""
    transfer, labels = job.blueprint.transfer, job.blueprint.outline().head.labels
    if labels and tuple(labels) != tuple(original.head.labels):
        raise ConfigError(
            f"The data has the labels {list(labels)[:12]}, and {job.run.pretrained} was trained for "
            f"{list(original.head.labels)[:12] or 'none'}. Relabel the data, or fine-tune with plugformer train."
        )
    if transfer is not None and (fresh := [name for name in transfer.new if name.startswith(("head.", "embedding."))]):
        raise ConfigError(
            f"{job.run.pretrained} has no trained {fresh[0]}, which task={job.run.task.name} needs here. "
            "Choose the task that it was trained for, or fine-tune with plugformer train."
        )
