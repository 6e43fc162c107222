"""The runs that a command line with several values stands for."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import product

from plugformer.composition.overrides import choices, key_of, merged
from plugformer.composition.workspace import Workspace
from plugformer.registry.errors import ConfigError
from plugformer.registry.limits import MOST_JOBS


def with_sweeper_params(overrides: Sequence[str], workspace: Workspace) -> list[str]:
    """Add the axes that a YAML file holds as `hydra.sweeper.params`. The command line replaces them, key by key."""
    params = workspace.hydra_settings(overrides).get("sweeper", {}).get("params") or {}
    return last_of_each_key([*(f"{key}={values}" for key, values in params.items()), *overrides])


def last_of_each_key(overrides: Iterable[str]) -> list[str]:
    """A key that is given twice keeps its first position and takes its last value."""
    return list({key_of(text): text for text in overrides}.values())


def sweep_axes(overrides: Sequence[str], workspace: Workspace) -> dict[str, list[str]]:
    """For each key, in the order given, the single overrides that it takes."""
    files = workspace.files()
    texts = with_sweeper_params(overrides, workspace)
    axes = {key_of(text): choices(files.as_typed(text), files.names) for text in texts}
    for key, values in axes.items():
        if len(set(values)) < len(values):
            raise ConfigError(f"{key} is given the same value twice. List each once.")
    return axes


def refuse_varying_out(workspace: Workspace, jobs: Iterable[Sequence[str]]) -> None:
    """`out` is the folder of a whole sweep, so it cannot follow a job's keys, as in out=runs/${seed}."""

    def out_of(overrides: Sequence[str]) -> object:
        return merged(workspace.configure(overrides).layers).get("out")

    first, *others = jobs
    out = out_of(first)
    for other in map(out_of, others):
        if other != out and out_of(first) == out:  # ${now:...} differs between calls, and is allowed
            raise ConfigError(
                f"out would be {out} for one run and {other} for another. It is the folder of the whole sweep, in "
                "which each run gets its own. Take the ${...} out of it."
            )


@dataclass(frozen=True)
class Grid:
    axes: dict[str, list[str]]

    @classmethod
    def of(cls, overrides: Sequence[str], workspace: Workspace) -> "Grid":
        axes = sweep_axes(overrides, workspace)
        if (size := math.prod(map(len, axes.values()))) > MOST_JOBS:
            raise ConfigError(f"These overrides make {size:,} runs, and the limit is {MOST_JOBS:,}.")
        return cls(axes)

    @property
    def fixed(self) -> list[str]:
        return [values[0] for values in self.axes.values() if len(values) == 1]

    @property
    def arms(self) -> list[list[str]]:
        """Each combination of the overrides that vary. The first holds every key's first value."""
        return [list(arm) for arm in product(*(values for values in self.axes.values() if len(values) > 1))]
