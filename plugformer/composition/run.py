"""The keys that describe a run, as opposed to its model."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Annotated, Any, Literal

from plugformer.composition.keys import read_key, read_list
from plugformer.composition.settings import Level, Setting, Settings
from plugformer.composition.spec import Choice, Tree
from plugformer.registry.catalog import Registry
from plugformer.registry.errors import ConfigError, suggest
from plugformer.registry.limits import LARGEST_SEED, LONGEST_SEQUENCE, MOST_THREADS
from plugformer.registry.options import Bounds, Count, Index, Option, Positive

Precision = Literal["auto", "float32", "tf32", "bfloat16", "float16", "fp32", "bf16", "fp16"]
Length = Annotated[int, Bounds(at_least=1, at_most=LONGEST_SEQUENCE)]
BUDGETS = ("tokens", "flops", "seconds", "tokens_per_parameter")
"""The keys under `train` that say how long a run is, in place of `steps`."""
LENGTH_KEYS = tuple(f"train.{key}" for key in ("steps", *BUDGETS))


@dataclass(frozen=True)
class Train:
    steps: Index = 1000
    batch_size: Count = 16
    """Examples in one update, over all ranks and accumulated parts."""
    length: Length = 64
    lr: Positive | None = None
    """The peak rate; null takes the optimizer's own, or a thirtieth of it with `pretrained`."""
    warmup: Index | None = None
    """Steps; null takes a tenth of the run, up to 200."""
    clip: Positive | None = 1.0
    accumulate: Count = 1
    """How many parts each rank cuts its share of a batch into."""
    activation_checkpointing: bool = False
    save_every: Count | None = None
    """Steps; null saves every ten minutes."""
    tensorboard: bool = False
    """The same as `callbacks.tensorboard=true`."""
    freeze: tuple[str, ...] = ()
    """Patterns of the names of parameters, or of modules, that are not to be trained."""
    diagnostics: bool = False
    """Also log each layer's activation size, largest attention logit and update size."""
    extendable: bool = False
    """Keep the state from before the rate decays, so that the run can be resumed with more steps."""
    tokens: Positive | None = None
    """In place of `steps`: train until so many tokens have been read."""
    flops: Positive | None = None
    """In place of `steps`: at three times the forward FLOPs for each token."""
    seconds: Positive | None = None
    """In place of `steps`: of updates alone. The schedule then follows the clock."""
    tokens_per_parameter: Positive | None = None
    """In place of `steps`: tokens for each of the model's parameters."""

    @property
    def budget(self) -> tuple[str, float] | None:
        """The key that stands in for `steps`, with its value."""
        return next(((key, value) for key in BUDGETS if (value := getattr(self, key)) is not None), None)


@dataclass(frozen=True)
class Eval:
    every: Count | None = None
    """Steps between validations; null validates at the end alone."""
    lengths: tuple[Length, ...] = ()
    """Further lengths to validate the final model at."""
    harness: tuple[str, ...] = ()
    """Tasks of lm-evaluation-harness to score the final model on."""
    harness_path: str | None = None
    """A folder with task files of the user's own."""
    harness_limit: Count | None = None
    """Score only so many of each task's first rows."""
    harness_shots: Index | None = None
    """Solved examples in each prompt; null takes each task's own number."""
    harness_length: Length | None = None
    """The most tokens that the model reads at once; null takes the length that it was trained at."""


@dataclass(frozen=True)
class RunSpec:
    task: Choice = Choice("lm")
    data: Choice | None = None
    """Null takes the task's own."""
    tokenizer: Choice = Choice("char")
    optimizer: Choice = Choice("adamw")
    schedule: Choice = Choice("trapezoid")
    train: Train = field(default_factory=Train)
    eval: Eval = field(default_factory=Eval)
    pretrained: str | None = None
    seed: Annotated[int, Bounds(at_least=0, at_most=LARGEST_SEED)] = 0
    device: Literal["auto", "cpu", "cuda"] = "auto"
    precision: Precision = "auto"
    compile: bool = False
    threads: Annotated[int, Bounds(at_least=1, at_most=MOST_THREADS)] | None = None
    parallel: Literal["ddp", "fsdp"] | None = None
    """Null is ddp under torchrun."""
    out: str | None = None
    overwrite: bool = False
    resume: bool = False
    deterministic: bool = False
    """Use only kernels that add in a fixed order, so that a run on a GPU repeats bit for bit."""
    callbacks: tuple[Choice, ...] = ()

    def choices(self) -> list[tuple[str, Choice]]:
        """Each chosen component, with its kind."""
        slots = [(kind, choice) for kind, choice in vars(self).items() if isinstance(choice, Choice)]
        return [*slots, *(("callback", choice) for choice in self.callbacks)]

    def to_data(self) -> Tree:
        data: Tree = _data(self)
        return data | {"callbacks": {choice.name: choice.options for choice in self.callbacks}}


RUN_ROOTS = tuple(f.name for f in fields(RunSpec))


def run_keys(section: Any = RunSpec, prefix: str = "") -> Iterator[tuple[str, Option]]:
    """Every dotted key with its type and default. A slot's type is `Choice`."""
    for f in fields(section):
        if is_dataclass(f.type) and f.type is not Choice:
            yield from run_keys(f.type, f"{prefix}{f.name}.")
        elif f.name != "callbacks":
            slot = f.type in (Choice, Choice | None)
            yield prefix + f.name, Option(prefix + f.name, Choice if slot else f.type, f.default)


RUN_KEYS = dict(run_keys())


def resolve_run(trees: Sequence[Tree], registry: Registry) -> RunSpec:
    found = [
        s for source, tree in enumerate(trees) for s in _read(tree, Setting("", None, None, Level.OVERLAY, source))
    ]
    slots = {key: option.default for key, option in RUN_KEYS.items() if option.annotation is Choice}
    found += [Setting(key, "name", choice.name, Level.DEFAULT) for key, choice in slots.items() if choice]
    task = Settings(found).choice("task", registry["task"])[0]
    if (data := registry["task"].find(task.name).cls.default_data) is not None:
        found.append(Setting("data", "name", data, Level.DEFAULT))
    settings = Settings(_with_one_budget(found))
    values = {key: settings.value(option) for key, option in RUN_KEYS.items() if key not in slots}
    values |= {key: settings.choice(key, registry[key])[0] if settings.at(key) else None for key in slots}
    values["callbacks"] = tuple(choice for choice, _ in settings.listed("callbacks", registry["callback"]))
    settings.refuse_misfits()
    spec: RunSpec = _section(RunSpec, values, "")
    return spec


def _with_one_budget(found: list[Setting]) -> list[Setting]:
    """The command line's budget replaces an experiment's, whichever key each uses."""
    budgets = [s for s in found if s.key in LENGTH_KEYS]
    latest = {setting.key: setting for setting in budgets}
    stated = sorted((s for s in latest.values() if s.value is not None), key=lambda setting: -setting.source)
    if len(stated) > 1 and stated[0].source == stated[1].source:
        raise ConfigError(f"{stated[0]} and {stated[1]} both say how long to train. Give only one of them.")
    return [setting for setting in found if setting not in budgets or setting in stated[:1]]


def with_added_keys(run: Tree) -> Tree:
    """A stored run with the defaults of the keys that have been added since."""
    usual = RunSpec().to_data()
    return usual | run | {section: usual[section] | run[section] for section in ("train", "eval")}


def _read(tree: Mapping[str, Any], scope: Setting, prefix: str = "") -> Iterator[Setting]:
    for name, value in tree.items():
        key = f"{prefix}{name}"
        if option := RUN_KEYS.get(key):
            yield from read_key(scope, key, value, None if option.annotation is Choice else option)
        elif key == "callbacks":
            yield from read_list(scope, key, value)
        elif not any(known.startswith(f"{key}.") for known in RUN_KEYS):
            siblings = [known for known in RUN_KEYS if known.startswith(prefix)]
            raise ConfigError(f"{key}={value}: there is no such key. {suggest(key, siblings)}")
        elif isinstance(value, Mapping):
            yield from _read(value, scope, f"{key}.")
        else:
            raise ConfigError(f"{key}={value}: this holds keys of its own, as in {key}.KEY=VALUE.")


def _section(section: Any, values: Tree, prefix: str) -> Any:
    keys = {f.name: (f"{prefix}{f.name}", f.type) for f in fields(section)}
    return section(**{n: values[k] if k in values else _section(t, values, f"{k}.") for n, (k, t) in keys.items()})


def _data(value: Any) -> Any:
    if isinstance(value, Choice):
        return value.to_data()
    if isinstance(value, tuple):
        return list(value)
    return {f.name: _data(getattr(value, f.name)) for f in fields(value)} if is_dataclass(value) else value
