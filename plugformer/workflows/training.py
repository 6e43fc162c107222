"""One training run."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from plugformer.blueprint import create_model, refuse_idle_init
from plugformer.components.architectures import Model
from plugformer.composition.config import Config, configure
from plugformer.composition.run import RUN_ROOTS
from plugformer.composition.spec import Tree
from plugformer.composition.workspace import Location, Workspace
from plugformer.registry.contracts.callback import Callback, RunContext
from plugformer.registry.errors import CheckpointError, ConfigError
from plugformer.stored.runs import RESULT, RUN, read_record
from plugformer.training import checks
from plugformer.training.folder.claim import output_folder
from plugformer.training.job import Job
from plugformer.workflows.progress import train_with_progress
from plugformer.workflows.session import Terminal, afresh, refuse_hydra_keys, refuse_multirun


@dataclass
class Run:
    """A run that has ended."""

    folder: Path
    result: Tree = field(repr=False)
    """What its `result.json` holds."""
    _model: Model | None = field(default=None, repr=False)

    @property
    def status(self) -> str:
        """`completed` or `diverged`; in a multirun, also `failed`."""
        return str(self.result["status"])

    @property
    def metrics(self) -> dict[str, Any]:
        """Those of its last validation. One that is not finite is None."""
        return dict(self.result["metrics"])

    @property
    def model(self) -> Model:
        """In evaluation mode, and on the device that trained it. One that this process did not train is loaded."""
        if self._model is None:
            if read_record(self.folder / RESULT) != self.result:
                raise CheckpointError(f"{self.folder} no longer holds this run, so its model cannot be loaded.")
            self._model = create_model(configure([]).using(pretrained=str(self.folder)))
        return self._model.eval()


def train(
    *overrides: str,
    callbacks: Callback | Sequence[Callback] = (),
    quiet: bool = False,
    plugins: Location | Iterable[Location] = (),
    config_dirs: Location | Iterable[Location] = (),
    config_name: str | None = None,
) -> Run:
    """What `plugformer train` does with these overrides. `callbacks` are objects, beside those that keys turn on."""
    workspace, terminal, keeper = Workspace.of(config_dirs, plugins, config_name), Terminal(quiet), _Keeper()
    callbacks = list(callbacks) if isinstance(callbacks, Iterable) else [callbacks]
    if odd := [callback for callback in callbacks if not isinstance(callback, Callback)]:
        raise ConfigError(f"callbacks holds {odd[0]!r}. Give instances of subclasses of plugformer.Callback.")
    refuse_multirun(overrides, workspace, "plugformer.train", "Use plugformer.multirun, or add hydra.mode=RUN.")
    refuse_hydra_keys(overrides, "a single run", "hydra.run.dir")
    with afresh():
        job = Job.prepare(_with_run_dir(workspace.configure(overrides)).for_model("train", *RUN_ROOTS))
        folder = output_folder(job.run, "train")
        if not (job.run.resume and (folder / RUN).exists()):  # a sweep's job goes on with the overrides it began with
            refuse_idle_init(job.blueprint)
        checks.refuse_leaks(job, "trained")
        for note in filter(None, [*job.notes, job.starting_note]) if job.ranks.leads else ():
            terminal.note(note)
        result = train_with_progress(job, folder, terminal, [*callbacks, *[keeper] * (not job.ranks.sharded)])
    if job.ranks.leads:
        terminal.say(f"Results are in {folder}")
    return Run(folder, result if job.ranks.leads else read_record(folder / RESULT) or result, keeper.model)


class _Keeper(Callback):
    model: Model | None = None

    def on_end(self, run: RunContext, result: Mapping[str, Any]) -> None:
        self.model = run.model


def _with_run_dir(config: Config) -> Config:
    """`hydra.run.dir` is Hydra's name for `out`. As for any key, what is typed beats what a file says."""
    typed = any(text.lstrip("+").startswith("hydra.run.dir=") for text in config.overrides)
    if typed and "out" in config.typed:
        raise ConfigError("hydra.run.dir and out both name the run's folder. Give one of them.")
    if config.given("out") and not typed:
        return config
    return config if (folder := config.hydra_folder("run")) is None else config.using(out=folder)
