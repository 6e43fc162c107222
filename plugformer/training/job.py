"""A run that has been checked and can start."""

from dataclasses import dataclass
from functools import lru_cache

from plugformer.checkpoint import Checkpoint
from plugformer.composition.config import Config
from plugformer.composition.run import RunSpec
from plugformer.composition.spec import Choice
from plugformer.hardware import Hardware
from plugformer.models import Blueprint, open_pretrained, plan_model
from plugformer.registry.catalog import Registry
from plugformer.registry.contracts.tokenizer import Tokenizer
from plugformer.registry.contracts.training import Task
from plugformer.registry.errors import ConfigError


@dataclass(frozen=True)
class Job:
    config: Config
    run: RunSpec
    hardware: Hardware
    task: Task
    blueprint: Blueprint

    @classmethod
    def prepare(cls, config: Config) -> "Job":
        """Find every mistake that can be found without allocating a weight."""
        run = config.run
        hardware = Hardware.choose(run)
        checkpoint = open_pretrained(config)
        task = _task(config, run, checkpoint)
        blueprint = plan_model(config, checkpoint, task.model_settings())
        task.check(blueprint.outline())
        return cls(config, run, hardware, task, blueprint)


def _task(config: Config, run: RunSpec, checkpoint: Checkpoint | None) -> Task:
    needs = config.registry["task"].find(run.task.name).needs
    given = {"data": "data" in config.typed, "tokenizer": "tokenizer" in config.typed}
    for key in (key for key, typed in given.items() if typed and key not in needs):
        raise ConfigError(f"{key} would do nothing: task={run.task.name} makes its own tokens. Leave it out.")
    if "length" not in needs and "length" in config.typed.get("train", {}):
        raise ConfigError(f"train.length would do nothing: task={run.task.name} has options of its own for length.")
    if "data" in needs and run.data is None:
        raise ConfigError(
            f"task={run.task.name} needs data. Add data=NAME, from: {', '.join(config.registry['data'])}."
        )
    if checkpoint is None or checkpoint.tokenizer is None:
        return create_task(config.registry, run.task, run.data, run.tokenizer, run.train.length)
    if config.given("tokenizer") and run.tokenizer != checkpoint.tokenizer.choice:
        raise ConfigError(f"tokenizer={run.tokenizer.name}: a pretrained model keeps its own tokenizer. Leave it out.")
    return create_task(config.registry, run.task, run.data, checkpoint.tokenizer, run.train.length)


@lru_cache(maxsize=4)
def create_task(
    registry: Registry, task: Choice, data: Choice | None, tokenizer: Choice | Tokenizer, length: int
) -> Task:
    """Remembered, so that the runs of a sweep read and tokenise their data once. Each command starts afresh."""
    if isinstance(tokenizer, Choice):
        fresh: Tokenizer = registry["tokenizer"].find(tokenizer.name).create(tokenizer.options)
        fresh.choice, tokenizer = tokenizer, fresh
    source = None if data is None else registry["data"].find(data.name).create(data.options)
    made: Task = registry["task"].find(task.name).create(task.options, data=source, tokenizer=tokenizer, length=length)
    return made
