"""An ablation, from its overrides to its results."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from plugformer.composition.spec import Tree
from plugformer.composition.workspace import Location, Workspace
from plugformer.workflows.session import Terminal, afresh


@dataclass(frozen=True)
class Ablation:
    folder: Path
    arms: list[Tree] = field(repr=False)
    """As in `report.json`: each with its `name`, `mean`, `verdict`, `difference` and more."""
    runs: list[Tree] = field(repr=False)
    """The rows of `runs.csv`: each factor, `seed`, each metric and each cost."""
    whole: bool
    """Whether every run that counts has completed."""
    scaling: list[Tree] = field(default_factory=list, repr=False)
    """With a ladder, as in `report.json`: each arm's `compute_multiplier`, `ci_low`, `ci_high`, `trend` and more."""


def ablate(
    *overrides: str,
    dry_run: bool = False,
    quiet: bool = False,
    plugins: Location | Iterable[Location] = (),
    config_dirs: Location | Iterable[Location] = (),
    config_name: str | None = None,
) -> Ablation:
    """What `plugformer ablate` does with these overrides. Called again, it runs only what is new."""
    # Reports need SciPy and Matplotlib, for which `plugformer.build` should not have to wait.
    from plugformer.sweeps.designing.plan import Planner
    from plugformer.sweeps.reporting.formats.records import arm_records, run_rows, scaling_records
    from plugformer.workflows.sweeping import carry_out

    workspace = Workspace.of(config_dirs, plugins, config_name)
    with afresh():
        plan = Planner(overrides, workspace).plan()
        summary = carry_out(plan, workspace, Terminal(quiet), dry_run)
    return Ablation(plan.folder, arm_records(summary), run_rows(summary), summary.whole, scaling_records(summary))
