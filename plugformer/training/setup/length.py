"""The default `train.length`, which follows from the examples, the model and the run that trained it."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace

from plugformer.components.architectures import Model
from plugformer.composition.config import Config
from plugformer.composition.overrides import merged
from plugformer.composition.run import Train
from plugformer.registry.contracts.importer import Pretrained
from plugformer.registry.contracts.training import Task
from plugformer.registry.errors import ConfigError
from plugformer.registry.limits import LONGEST_DEFAULT_LENGTH
from plugformer.training.setup.inherited import earlier_length, length_for_same_examples
from plugformer.training.setup.mixture import Mixed


@dataclass(frozen=True)
class Sized:
    """A task at the length that the run will have."""

    task: Task
    data_hash: str
    length: int
    max_length: int | None = None
    """What a new model's `max_length` must be raised to, so that its learned positions hold that length."""

    def with_room(self, config: Config) -> Config:
        if self.max_length is None:
            return config
        return replace(config, experiment={**config.experiment, "max_length": self.max_length})


def sized_task(
    config: Config,
    checkpoint: Pretrained | None,
    create: Callable[[int, bool], tuple[Task, str]],
    outline_for: Callable[[Task], Model],
    usual: int = Train.length,
) -> Sized:
    """Make the run's task. Unless `train.length` is given, it is long enough for every example that the model can read.

    `create` takes a length and whether to measure the examples, and returns a task and its data's hash.
    `usual` is the length of running text, and the least for examples, where no earlier run gives another.
    """
    run = config.run
    if length_is_given(config) or "length" not in config.registry["task"].find(run.task.name).needs:
        return Sized(*create(run.train.length, False), run.train.length)
    usual = earlier_length(config, checkpoint) or usual
    task, data_hash = create(usual, True)
    parts = [part for part, _ in task.parts.values()] if isinstance(task, Mixed) else [task]
    if (longest := max(filter(None, (part.longest_example for part in parts)), default=None)) is None:
        return Sized(task, data_hash, usual)  # running text and generated rows fill any length
    needed, where = longest

    outline, max_length = outline_for(task), None
    limit = min((stack.limit for stack in outline.stacks if stack.limit is not None), default=None)
    if checkpoint is None and not config.given("max_length") and limit is not None and limit < needed:
        limit, max_length = needed, outline.spec.max_length + needed - limit
    if checkpoint is not None and checkpoint.tokenizer and not (checkpoint.earlier_runs or run.train.steps):
        limit = min(filter(None, (limit, checkpoint.tokenizer.trained_length)), default=None)  # as its makers score it

    if (length := length_for_same_examples(config, data_hash)) is None:
        length = max(usual, needed)
        if min(length, limit or length) > max(usual, LONGEST_DEFAULT_LENGTH):
            raise ConfigError(
                f"{where} has {needed:,} tokens, and by default a run holds up to "
                f"{LONGEST_DEFAULT_LENGTH:,}. Remove that example, or set train.length: {needed} holds it, "
                "and a smaller one cuts it."
            )
    length = min(length, limit or length)
    if not (needed <= length <= LONGEST_DEFAULT_LENGTH and all(part.measures_examples for part in parts)):
        task, data_hash = create(length, False)
    task = copy.copy(task)  # a sweep's runs share the one that `create` made
    task.notes = [*task.notes, _note(length, needed, where, limit)]
    return Sized(task, data_hash, length, max_length)


def length_is_given(config: Config) -> bool:
    return "length" in merged(config.layers).get("train", {})


def _note(length: int, needed: int, where: str, limit: int | None) -> str:
    if needed <= length:
        return f"train.length={length} holds every example."
    example = f"The longest example ({where}) has {needed:,} tokens"
    if length == limit:
        return f"Warning: train.length={length} is the most that this model reads. {example}."
    return f"train.length={length} is the earlier run's, on the same examples. {example}."
