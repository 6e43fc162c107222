"""sweep.json: a sweep's arms, and where their runs are. With each run's result.json, it is all that a report needs."""

import json
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from plugformer.composition.run import with_added_keys
from plugformer.composition.spec import Tree
from plugformer.registry.discovery import installed
from plugformer.registry.errors import InputError
from plugformer.registry.kinds import LISTS
from plugformer.utils.storage import write_json

MANIFEST, FORMAT = "sweep.json", 1
BOOKKEEPING = (
    *("seed", "out", "overwrite", "resume", "threads"),
    *("train.save_every", "train.tensorboard", "train.extendable"),
)
"""Run keys that are no part of what an arm is."""
DATA_HASH = "data.hash"
PROBLEM_ROOTS = ("task", "data")
"""The keys that say what is learnt. A report's sections are named after them."""


@dataclass(frozen=True)
class Run:
    seed: int
    folder: str
    """Relative to the sweep's, so that a sweep can be moved."""
    lr: float | None = None
    """Its rate from `lr_grid`."""


@dataclass(frozen=True, kw_only=True)
class Arm:
    name: str
    overrides: list[str]
    """Those that set it apart from the other arms."""
    runs: list[Run]
    levels: dict[str, str] = field(default_factory=dict)
    task: str = ""
    """Its entry under `tasks`."""
    size: str = ""
    """Its rung of the `ladder`, as that rung's overrides."""
    settings: Tree
    """The resolved model and run, by dotted key."""
    metrics: dict[str, bool]
    """Whether higher is better, for each metric of its task. The headline comes first."""
    tokenizer: str = ""
    """Equal in arms whose tokens are the same."""
    identities: dict[str, list[str]] = field(default_factory=dict)
    """Each metric's quantity, targets and unit. Older folders have none."""
    notes: list[str] = field(default_factory=list)
    """What the plan said about its data and its model."""
    costs: dict[str, int] = field(default_factory=dict)
    matched: list[str] = field(default_factory=list)
    command: list[str] = field(default_factory=list)
    """The arguments of `plugformer train` that give this arm, less its seed and its rate from `lr_grid`."""

    @property
    def unsized(self) -> list[str]:
        """Its overrides without its rung's. They are the same at every size."""
        return [text for text in self.overrides if text not in shlex.split(self.size)]


@dataclass(frozen=True, kw_only=True)
class Sweep:
    arms: list[Arm]
    command: list[str] = field(default_factory=list)
    metric: str | None = None
    notes: list[str] = field(default_factory=list)

    def write(self, folder: Path) -> None:
        write_json(folder / MANIFEST, {"format": FORMAT, **asdict(self)})

    @classmethod
    def read(cls, folder: Path) -> "Sweep":
        path = folder / MANIFEST
        try:
            data = json.loads(path.read_text("utf-8-sig"))
            if (version := data.pop("format")) > FORMAT:
                raise InputError(f"{path} has format {version}, and this release reads {FORMAT}. Upgrade plugformer.")
            arms = [Arm(**arm | {"runs": [Run(**run) for run in arm["runs"]]}) for arm in data["arms"]]
            return cls(**data | {"arms": arms})
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise InputError(f"{path} is damaged ({error!r}). Delete it, and run the sweep's command again.") from None


def dotted(tree: Mapping[Any, Any], prefix: str = "") -> Tree:
    """Nested settings by the keys of the command line, where `norm: {name: rms}` is `norm`."""
    flat: Tree = {}
    for key, value in tree.items():
        if prefix[:-1].rpartition(".")[2] in LISTS and value == {}:  # turned on, with no option to show for it
            flat[f"{prefix}{key}"] = True
        elif isinstance(value, Mapping):
            flat |= dotted(value, f"{prefix}{key}.")
        else:
            flat[prefix[:-1] if prefix and key == "name" else f"{prefix}{key}"] = value
    return flat


def settings_of(model: Tree, run: Tree, data_hash: str) -> Tree:
    run, known = with_added_keys(run), installed()["callback"]
    run["callbacks"] = {n: its for n, its in run["callbacks"].items() if not (n in known and known[n].cls.logs_only)}
    stored = json.loads(json.dumps(model | run, default=repr))
    return {key: value for key, value in dotted(stored).items() if key not in BOOKKEEPING} | {DATA_HASH: data_hash}


def problem_of(arm: Arm) -> Tree:
    return {key: value for key, value in arm.settings.items() if key.partition(".")[0] in PROBLEM_ROOTS}


def metrics_of(directions: Mapping[str, str], lengths: Sequence[int], harness: Mapping[str, str]) -> dict[str, bool]:
    suffixes = ["", *(f"@{length}" for length in lengths)]
    own = {name + suffix: better for suffix in suffixes for name, better in directions.items()}
    return {name: better == "higher" for name, better in {**own, **harness}.items()}
