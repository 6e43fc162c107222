"""What a fine-tuning or evaluation takes over from the run that trained its `pretrained=` model."""

import json
from collections.abc import Sequence
from dataclasses import replace

from plugformer.composition.config import Config
from plugformer.composition.overrides import merged
from plugformer.composition.run import Train
from plugformer.composition.spec import Tree
from plugformer.registry.contracts.importer import Pretrained
from plugformer.registry.entries import Entry
from plugformer.stored.runs import run_beside


def earlier_run(config: Config) -> Tree | None:
    """The record of the run that trained the `pretrained=` model, unless the command names another task."""
    if (record := run_beside(merged(config.layers).get("pretrained"))) is None or record.get("metric_names") == {}:
        return None  # a run that only the harness scored has no task to hand on
    return record if given_name(config, "task") in (None, record["run"]["task"]["name"]) else None


def inherited(config: Config) -> Config:
    """The earlier run's task and data fill in for those that the command leaves out."""
    if (record := earlier_run(config)) is None:
        return config
    defaults, data = {"task": inherited_task(record)}, record["run"]["data"]
    if data is not None:
        defaults["data"] = _data_defaults(config, data) if config.given("data") else data
    return replace(config, experiment=merged([defaults, config.experiment]))


def inherited_task(record: Tree) -> Tree:
    """A run's task, without the options that were pinned for the sake of that run's own figures."""
    pinned = (record["pinned_settings"] or {}).get("task", {})
    return {key: value for key, value in record["run"]["task"].items() if key not in pinned}


def earlier_length(config: Config, checkpoint: Pretrained | None) -> int | None:
    """The `train.length` that the `pretrained=` model was last trained at, if plugformer trained it."""
    record = run_beside(merged(config.layers).get("pretrained"))
    if record is not None and record.get("metric_names") != {}:
        return int(record["run"]["train"]["length"])
    return None if checkpoint is None else checkpoint.longest_trained or None


def length_for_same_examples(config: Config, data_hash: str) -> int | None:
    """The earlier run's length, if this one has its task and data. Examples that it chose to cut are then cut again.

    The usual length in a run with pinned settings was no such choice, but the default of its day.
    """
    if (record := earlier_run(config)) is None or record["data_hash"] != data_hash:
        return None
    length = int(record["run"]["train"]["length"])
    return None if record["pinned_settings"] and length == Train.length else length


def _data_defaults(config: Config, data: Tree) -> Tree:
    """Other files take over the reader and their format. Keys that name no files only adjust the run's own data."""
    reader, given = config.registry["data"].get(data["name"]), given_options(config, "data")
    if reader is None or given.get("name", data["name"]) != data["name"]:
        return {"name": data["name"]}
    if reader.required and not _names_files(given, reader.required):
        return {key: value for key, value in data.items() if key not in _replaced(reader, given)}
    return {"name": data["name"]} | {key: data[key] for key in reader.cls.format_options if key in data}


def _names_files(given: Tree, required: Sequence[str]) -> bool:
    """In a mixture, that is said by its sources."""
    nested = [each for key in required if isinstance(given.get(key), dict) for each in given[key].values()]
    if nested:
        return any(isinstance(each, str) or {"name", "path"} & set(each or ()) for each in nested)
    return any(key in given for key in required)


def _replaced(reader: Entry, given: Tree) -> Sequence[str]:
    """The run's options that the given ones rule out. Another split replaces every option of the old one."""
    if not given.keys() & set(alternatives := reader.declares.alternatives):
        return ()
    return [
        *alternatives,
        *(key for key in reader.options if "validation" in alternatives and key.startswith("validation_")),
    ]


def dropped_options(config: Config) -> list[str]:
    """Notes on how the earlier run read its files, where the same reader now reads others without being told so."""
    record, now = earlier_run(config), config.run.data
    if record is None or now is None or (before := record["run"]["data"] or {}).get("name") != now.name:
        return []
    options, given = config.registry["data"][now.name].options, given_options(config, "data")
    return [
        f"Warning: the model was trained with data.{key}={json.dumps(before[key])}, which is not taken over."
        for key, value in now.to_data().items()
        if key in options and key not in given and not key.startswith("validation") and before.get(key, value) != value
    ]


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
