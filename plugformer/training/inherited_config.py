"""What a command takes over from the run that trained its `pretrained=` model."""

from dataclasses import replace
from pathlib import Path

from plugformer.composition.config import Config
from plugformer.composition.overrides import merged
from plugformer.composition.spec import Tree
from plugformer.training.folder import BEST, CHECKPOINT, RUN, read_record


def earlier_run(config: Config) -> Tree | None:
    """The `run.json` beside the pretrained model, unless the command names another task than it had."""
    if not isinstance(source := merged(config.layers).get("pretrained"), str):
        return None
    path = Path(source).expanduser()
    folder = path.parent if path.name in (CHECKPOINT, BEST) else path
    if not folder.is_dir() or (record := read_record(folder / RUN)) is None:
        return None
    return record if given_name(config, "task") in (None, record["run"]["task"]["name"]) else None


def inherited(config: Config) -> Config:
    """The earlier run's task and data fill in for those that the command leaves out."""
    if (record := earlier_run(config)) is None:
        return config
    task, data = record["run"]["task"], record["run"]["data"]
    defaults = {"task": task}
    if data is not None:
        defaults["data"] = {"name": data["name"]} if config.given("data") else data
    return replace(config, experiment=merged([defaults, config.experiment]))


def given_options(config: Config, slot: str) -> Tree:
    value = merged(config.layers).get(slot) or {}
    return value if isinstance(value, dict) else {"name": value}


def given_name(config: Config, slot: str) -> str | None:
    return None if (name := given_options(config, slot).get("name")) is None else str(name)
