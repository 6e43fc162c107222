"""Semantic textual similarity (STS), with sentence embeddings."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from plugformer.data.readers.records import as_number
from plugformer.registry.contracts.data import Data
from plugformer.registry.contracts.tokenizer import Tokenizer
from plugformer.registry.contracts.training import Batch, Forward, Loss, MetricIdentity
from plugformer.registry.errors import ConfigError, InputError
from plugformer.registry.options import Positive
from plugformer.tasks.examples import TextExampleTask, texts_of


class Similarity(TextExampleTask):
    """Sentence similarity: fit the cosine of two sentence embeddings to their score (Reimers and Gurevych 2019).

    Scores are divided by `scale`, by default the largest score. `val_loss` is the mean squared error.
    """

    graph_safe = prefetch_safe = True
    metric_names = {"spearman": "higher", "pearson": "higher", "val_loss": "lower"}
    comparable_options = ("scale",)

    def __init__(self, data: Data, tokenizer: Tokenizer, length: int, *, scale: Positive | None = None) -> None:
        examples = self.read(data, "text", "pair", "score")
        scores = []
        for example in examples:
            if (score := as_number(example.values[2])) is None:
                raise InputError(
                    f"{example.where}: the score {str(example.values[2])[:40]!r} is not a number. Mend it, or set "
                    "data.header=true if that line is a header."
                )
            scores.append(score)
        self._divisor = scale or max(map(abs, scores)) or 1.0
        self.targets = torch.tensor(scores) / self._divisor
        texts = texts_of(examples, 2)
        self.fit(tokenizer, length, texts)
        self.sides = [
            self.encode_column(examples, texts, 0, "first sentences"),
            self.encode_column(examples, texts, 1, "second sentences"),
        ]
        self.lengths = torch.maximum(self.sides[0].lengths, self.sides[1].lengths)

    def model_defaults(self) -> dict[str, Any]:
        return {"architecture": "encoder_only", "head": "pooled"}

    def check(self, model: Any) -> None:
        self.check_input(model, "similarity")
        if not model.head.pools or model.head.labels:
            raise ConfigError(f"head={model.spec.head.name} does not give one vector for a text. Use head=pooled.")

    def metric_identity(self, metric: str) -> MetricIdentity:
        unit = f"scores over {self._divisor}" if metric == "val_loss" else ""
        return MetricIdentity(metric, self.held_out_hash, unit)

    def collate(self, indices: Tensor) -> Batch:
        """Inputs and mask are [examples, 2, length]."""
        width = int(self.lengths[indices].max())

        def stacked(*sides: Tensor) -> Tensor:
            return torch.stack([F.pad(side, (0, width - side.shape[1])) for side in sides], 1)

        first, first_mask = self.sides[0].padded(indices)
        second, second_mask = self.sides[1].padded(indices)
        inputs, mask = stacked(first, second), stacked(first_mask, second_mask)
        return {"inputs": inputs, "mask": mask, "targets": self.targets[indices]}

    def loss(self, model: Forward, batch: Batch) -> Loss:
        cosines, auxiliary = _cosines(model, batch)
        return Loss(F.mse_loss(cosines, batch["targets"], reduction="sum"), len(cosines), auxiliary)

    def metrics(self, model: Any, val_loss: float) -> dict[str, float]:
        from scipy import stats

        found = self.map_validation(lambda indices: _cosines(model, self.collate_on(model.device, indices))[0].tolist())
        cosines, scores = np.array(list(found.values())), self.targets[list(found)].double().numpy()
        if cosines.min() == cosines.max() or scores.min() == scores.max():
            return {"spearman": math.nan, "pearson": math.nan}
        return {
            "spearman": float(stats.spearmanr(cosines, scores)[0]),
            "pearson": float(stats.pearsonr(cosines, scores)[0]),
        }


def _cosines(model: Forward, batch: Batch) -> tuple[Tensor, Tensor | None]:
    out = model(batch["inputs"].flatten(0, 1), batch["mask"].flatten(0, 1))
    return F.cosine_similarity(out.logits[0::2].float(), out.logits[1::2].float()), out.aux_loss
