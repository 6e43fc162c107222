"""The callback contract: hooks that a training run calls, and that may stop it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from plugformer.registry.errors import PluginError, suggest


@dataclass
class RunContext:
    """The training run, as a callback sees it."""

    model: Any
    folder: Path
    description: Mapping[str, Any]
    """The contents of `run.json`, such as the resolved `run` and `model`."""
    steps: int
    """The number of updates that the run is to make."""
    records: Sequence[Mapping[str, Any]]
    """The lines of `metrics.jsonl` so far, with those from before a resume."""
    leads: bool = True
    """Whether this is the main process (rank 0), which writes the files."""
    step: int = 0
    """The number of updates made so far."""
    stopped: str | None = None
    """The reason that was given to `stop`, if it has been called."""

    def stop(self, reason: str = "a callback asked for it") -> None:
        """End training after this step. The model is still validated and saved."""
        self.stopped = self.stopped or reason or "no reason was given"


class Callback:
    """Hooks into a training run. Override any of them; each is given the `RunContext` as `run`.

    The time that they take is not counted as the run's. A callback may run the model, but must not change its weights.

    ```python
    class GoodEnough(plugformer.Callback):
        def on_validation(self, run, metrics):
            if metrics["val_loss"] < 1.5:
                run.stop("the loss is below 1.5")
    ```
    """

    logs_only: ClassVar[bool] = False
    """True if it only logs. It then runs on rank 0 alone, and runs that differ only in it belong to one arm."""

    def __init_subclass__(cls, **options: Any) -> None:
        """Refuse an unknown `on_*` method, such as another library's `on_step_end`, which would never be called."""
        super().__init_subclass__(**options)
        events = [name for name in vars(Callback) if name.startswith("on_")]
        for name, member in vars(cls).items():
            if name.startswith("on_") and callable(member) and name not in events:
                raise PluginError(f"{cls.__name__}.{name} is never called. {suggest(name, events)}")

    def on_start(self, run: RunContext) -> None:
        """Before the first update, or the first after a resume."""

    def on_step(self, run: RunContext, figures: Mapping[str, float]) -> None:
        """After each update, with its `loss`, `grad_norm` and `lr`. Defining this makes each step wait for the GPU."""

    def on_validation(self, run: RunContext, metrics: Mapping[str, float]) -> None:
        """After each validation, the last one included unless the run was stopped."""

    def on_log(self, run: RunContext, record: Mapping[str, Any]) -> None:
        """With each line of `metrics.jsonl`: the means over a stretch of steps, or a validation."""

    def on_end(self, run: RunContext, result: Mapping[str, Any]) -> None:
        """With the contents of `result.json`, whether the run completed, diverged or was interrupted."""

    def close(self) -> None:
        """Always called last, even after an error."""
