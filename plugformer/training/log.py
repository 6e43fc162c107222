"""A run's metrics as they arrive: metrics.jsonl, and TensorBoard's events if asked."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from plugformer.composition.spec import Tree
from plugformer.training.folder import METRICS, TENSORBOARD
from plugformer.utils.extras import require
from plugformer.utils.storage import naming, write_text


class MetricsLog:
    def __init__(self, folder: Path, records: Sequence[Tree], step: int, tensorboard: bool) -> None:
        """A resumed run starts from the `records` saved at `step`, so the steps that it repeats appear once."""
        self.path = folder / METRICS
        write_text(self.path, "".join(map(_line, records)))
        self.board: Any = None
        if tensorboard:
            writer = require("torch.utils.tensorboard", "tensorboard", "train.tensorboard=true").SummaryWriter
            self.board = writer(str(folder / TENSORBOARD), purge_step=step + 1)

    def write(self, record: Tree) -> None:
        with naming(self.path), self.path.open("a", encoding="utf-8") as file:
            file.write(_line(record))
        if self.board is None:
            return
        for name, value in record.items():
            if name != "step" and value is not None:
                self.board.add_scalar(name, value, record["step"])

    def close(self) -> None:
        if self.board is not None:
            self.board.close()


def finite_or_null(metrics: Mapping[str, float]) -> dict[str, float | None]:
    """JSON has no NaN or infinity."""
    return {name: value if math.isfinite(value) else None for name, value in metrics.items()}


def _line(record: Tree) -> str:
    return json.dumps(record) + "\n"
