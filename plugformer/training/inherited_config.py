"""What a command takes over from the run that trained its `pretrained=` model."""

from dataclasses import replace
from pathlib import Path

from plugformer.composition.config import Config
from plugformer.composition.overrides import merged
from plugformer.composition.spec import Tree
from plugformer.training.folder import BEST, CHECKPOINT, RUN, read_record


def run_beside(source: object) -> Tree | None:
    """The `run.json` of the run that a pretrained model came from."""
    if not isinstance(source, str):
        return None
    path = Path(source).expanduser()
    folder = path.parent if path.name in (CHECKPOINT, BEST) else path
    return read_record(folder / RUN) if folder.is_dir() else None


def earlier_run(config: Config) -> Tree | None:
    """That record, unless the command names another task than it had."""
    if (record := run_beside(merged(config.layers).get("pretrained"))) is None:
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


def harness_alone(config: Config) -> Config:
    """A trained model that is only scored by `eval.harness` needs no data, so it gets none unless some is named."""
    given = merged(config.layers)
    if "task" in given or "data" in given or "pretrained" not in given:
        return config
    run, task = config.run, config.registry["task"].displaced("harness") or "harness"
    if run.train.steps or not run.eval.harness or run.eval.lengths:
        return config
    return replace(config, experiment={**config.experiment, "task": {"name": task}})


def given_options(config: Config, slot: str) -> Tree:
    value = merged(config.layers).get(slot) or {}
    return value if isinstance(value, dict) else {"name": value}


def given_name(config: Config, slot: str) -> str | None:
    return None if (name := given_options(config, slot).get("name")) is None else str(name)
