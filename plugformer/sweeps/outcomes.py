"""What became of a run, as its folder tells it."""

import math
from dataclasses import dataclass, field
from pathlib import Path

from plugformer.composition.spec import Tree
from plugformer.training.folder import RESULT, parse_record

MEASURED = ("parameters", "seconds", "tokens_per_second", "peak_memory_bytes")
COMPLETED, DIVERGED, FAILED, UNFINISHED = "completed", "diverged", "failed", "unfinished"

Curve = list[tuple[int, float]]


@dataclass(frozen=True)
class Outcome:
    status: str
    error: str | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    """Only those that are finite, and none unless the run completed."""
    result: Tree = field(default_factory=dict)

    @classmethod
    def read(cls, folder: Path) -> "Outcome":
        try:
            result = parse_record(folder / RESULT)
            if result["status"] not in (COMPLETED, DIVERGED, FAILED):
                return cls(UNFINISHED, result=result)
            reported = result["metrics"] if result["status"] == COMPLETED else {}
            metrics = {k: float(v) for k, v in reported.items() if isinstance(v, int | float) and math.isfinite(v)}
            return cls(result["status"], result.get("error"), metrics, result)
        except FileNotFoundError:
            return cls(UNFINISHED)
        except (ValueError, KeyError, OSError) as error:
            return cls(FAILED, f"{RESULT} is damaged: {'it lacks ' * isinstance(error, KeyError)}{error}")

    @property
    def settled(self) -> bool:
        """Running it again would give the same."""
        return self.status in (COMPLETED, DIVERGED)

    @property
    def measured(self) -> dict[str, float | None]:
        return {key: self.result.get(key) for key in MEASURED}

    def training_curve(self) -> Curve:
        return [(step, loss) for step, loss in self.result.get("curve", ())]

    def validation_curve(self) -> Curve:
        return [(record["step"], record["val_loss"]) for record in self.result.get("validations", ())]
