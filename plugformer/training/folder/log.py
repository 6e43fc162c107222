"""A run's metrics as they arrive, in metrics.jsonl."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from plugformer.composition.spec import Tree
from plugformer.stored.runs import METRICS
from plugformer.utils.storage import naming, write_text


class MetricsLog:
    def __init__(self, folder: Path, records: Sequence[Tree]) -> None:
        """A resumed run starts from the `records` that it saved, so the steps that it repeats appear once."""
        self.path = folder / METRICS
        write_text(self.path, "".join(map(_line, records)))

    def write(self, record: Tree) -> None:
        with naming(self.path), self.path.open("a", encoding="utf-8") as file:
            file.write(_line(record))


def finite_or_null(metrics: Mapping[str, float]) -> dict[str, float | None]:
    """JSON has no NaN or infinity."""
    return {name: value if math.isfinite(value) else None for name, value in metrics.items()}


def _line(record: Tree) -> str:
    return json.dumps(record) + "\n"
