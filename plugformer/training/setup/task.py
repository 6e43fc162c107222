"""Making a run's task from its data and its tokenizer."""

from itertools import chain
from typing import Any

from plugformer.checkpoints.untrained import learnt_eos
from plugformer.components.seeds import stream
from plugformer.composition.config import Config
from plugformer.composition.overrides import merged
from plugformer.composition.run import RunSpec
from plugformer.composition.spec import Choice, Tree
from plugformer.identity.hashing import values_digest
from plugformer.registry.catalog import Registry
from plugformer.registry.contracts.data import Data, Mixture, TokenData
from plugformer.registry.contracts.importer import Pretrained
from plugformer.registry.contracts.tokenizer import Tokenizer
from plugformer.registry.contracts.training import Task
from plugformer.registry.errors import ConfigError
from plugformer.registry.warning_notes import cache_with_warnings
from plugformer.training.setup.measuring import measured
from plugformer.training.setup.mixture import Mixed
from plugformer.training.setup.splits import Splits


def tokenizer_for(config: Config, run: RunSpec, checkpoint: Pretrained | None) -> Choice | Tokenizer:
    if checkpoint is not None and checkpoint.tokenizer is not None:
        if config.given("tokenizer") and run.tokenizer != checkpoint.tokenizer.choice:
            raise ConfigError(f"tokenizer={run.tokenizer.name}: a pretrained model keeps its own. Leave it out.")
        if not run.train.steps and config.resumed is None:
            checkpoint.tokenizer.closes_documents = learnt_eos(checkpoint, checkpoint.tokenizer)
        return checkpoint.tokenizer
    if not config.given("tokenizer") and _is_tokenised(run.data, config.registry):
        return _bare_ids(config, checkpoint)
    return run.tokenizer


def _is_tokenised(choice: Choice | None, registry: Registry) -> bool:
    if choice is None or not issubclass((entry := registry["data"].find(choice.name)).cls, TokenData | Mixture):
        return False
    data = entry.create(choice.options)
    sources = [source for source, _ in data.parts().values()] if isinstance(data, Mixture) else [data]
    return all(isinstance(source, TokenData) for source in sources)


def _bare_ids(config: Config, checkpoint: Pretrained | None) -> Choice:
    """The tokenizer for ids whose text is not known. The model's own settings say how many there are."""
    base = (config.preset or {}) if checkpoint is None else checkpoint.base
    if (size := merged([base, *config.layers]).get("vocab_size")) is None:
        raise ConfigError(
            "Token ids do not say how large their vocabulary is. Add vocab_size=N, or the tokenizer that wrote them, "
            "as in tokenizer=huggingface tokenizer.source=openai-community/gpt2."
        )
    name = config.registry["tokenizer"].displaced("ids") or "ids"
    return Choice(name, (("size", config.registry["tokenizer"][name].options["size"].check(size, "vocab_size")),))


class Base(dict[str, Any]):
    """A checkpoint's model settings, made hashable for the cache of `create_task`."""

    def __hash__(self) -> int:  # type: ignore[override]
        return len(self)


@cache_with_warnings(maxsize=4)
@stream("workflow")  # every seed must get the same data, in whichever process it runs
def create_task(
    registry: Registry,
    task: Choice,
    data: Choice | None,
    tokenizer: Choice | Tokenizer,
    base: Tree | None,
    length: int,
    measure: bool,
    *,
    trains: bool,
    allow_overlap: bool,
) -> tuple[Task, str]:
    """A task and its data's hash. Remembered, so that a sweep reads its data once; each command starts afresh.

    With `measure`, a task on examples is made at a length that holds them, and has its `longest_example`.
    """
    if isinstance(tokenizer, Choice):
        fresh: Tokenizer = registry["tokenizer"].find(tokenizer.name).create(tokenizer.options)
        fresh.choice, tokenizer = tokenizer, fresh
    source: Data | None = None if data is None else registry["data"].find(data.name).create(data.options)
    entry = registry["task"].find(task.name)

    def create(its_data: Data | None, its_tokenizer: Tokenizer) -> Task:
        def at(length: int) -> Task:
            its_task: Task = entry.create(
                task.options, data=its_data, tokenizer=its_tokenizer, length=length, base=base
            )
            return its_task

        return measured(entry.cls, at, its_data, length) if measure else at(length)

    if isinstance(source, Mixture) and not entry.cls.takes_mixtures:
        able = ", ".join(name for name, other in registry["task"].items() if other.cls.takes_mixtures)
        raise ConfigError(f"task={task.name} cannot draw from a mixture. These can: {able}.")
    splits = None if source is None else Splits(source, tokenizer, trains=trains, allow_overlap=allow_overlap)
    given = None if splits is None else splits.data
    made = Mixed(given, tokenizer, entry.cls, create) if isinstance(given, Mixture) else create(given, tokenizer)
    data_notes = [] if splits is None else [*splits.data.notes, *splits.notes()]
    made.notes, made.guarded_splits = list(dict.fromkeys([*data_notes, *made.notes])), splits
    return made, (None if source is None else source.fingerprint()) or made.content_hash or _hash_batches(made)


def _hash_batches(task: Task) -> str:
    """Stands for the data of a task that makes its own."""
    batches = chain([task.batch(0, 0, 64)], task.validation(64))
    return values_digest(tensor for batch in batches for tensor in batch.values())
