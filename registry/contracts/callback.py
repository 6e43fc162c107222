"""The callback contract: code that hears a run as it goes, and may stop it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from plugformer.registry.errors import PluginError, suggest


@dataclass
class RunContext:
    """What a callback is shown of its run."""

    model: Any
    folder: Path
    description: Mapping[str, Any]
    """What `run.json` holds, such as the resolved `run` and `model`."""
    steps: int
    """The updates that it is to make."""
    records: Sequence[Mapping[str, Any]]
    """The lines of `metrics.jsonl` so far, with those from before a resume."""
    leads: bool = True
    """Whether this is the rank that writes files."""
    step: int = 0
    """The updates made so far."""
    stopped: str | None = None

    def stop(self, reason: str = "a callback asked for it") -> None:
        """End training after this step. The model is still validated and saved."""
        self.stopped = self.stopped or reason or "no reason was given"


class Callback:
    """Override what you want to hear. Time spent here is not counted as the run's."""

    logs_only: ClassVar[bool] = False
    """True if it only writes down what it hears. It then runs on the leading rank alone, and is no part of an arm."""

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
        """After each update, with its `loss`, `grad_norm` and `lr`. Hearing these makes each step wait for a GPU."""

    def on_validation(self, run: RunContext, metrics: Mapping[str, float]) -> None:
        """After each validation, the last one included unless the run was stopped."""

    def on_log(self, run: RunContext, record: Mapping[str, Any]) -> None:
        """With each line of `metrics.jsonl`: the means over a stretch of steps, or a validation."""

    def on_end(self, run: RunContext, result: Mapping[str, Any]) -> None:
        """With what `result.json` holds, whether the run completed, diverged or was interrupted."""

    def close(self) -> None:
        """Always called last, even after an error."""
