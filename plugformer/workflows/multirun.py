"""Many training runs from one set of overrides."""

from collections.abc import Iterable

from plugformer.composition.workspace import Location, Workspace
from plugformer.sweeps.outcomes import FAILED, Outcome
from plugformer.workflows.session import Terminal, afresh
from plugformer.workflows.training import Run


def multirun(
    *overrides: str,
    quiet: bool = False,
    plugins: Location | Iterable[Location] = (),
    config_dirs: Location | Iterable[Location] = (),
    config_name: str | None = None,
) -> list[Run]:
    """What `plugformer train -m` does with these overrides. Each run gets a numbered folder inside `out`."""
    # Launching needs SciPy, for which `plugformer.build` should not have to wait.
    from plugformer.sweeps.running.launcher import searches
    from plugformer.workflows.grid_runs import run_grid
    from plugformer.workflows.search import run_search

    workspace = Workspace.of(config_dirs, plugins, config_name)
    with afresh():
        run_all = run_search if searches(workspace.hydra_settings(overrides)) else run_grid
        errors = run_all(overrides, workspace, Terminal(quiet))
    failure = {"status": FAILED, "metrics": {"val_loss": None}}
    return [
        Run(folder, failure | {"error": error} if error else Outcome.read(folder).result or failure)
        for folder, error in errors.items()
    ]
