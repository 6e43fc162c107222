"""Text classification: one class for a text, or for a pair of texts."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from plugformer.composition.spec import Tree
from plugformer.registry.contracts.data import Data
from plugformer.registry.contracts.tokenizer import Tokenizer
from plugformer.registry.contracts.training import Batch, Forward, Loss, MetricIdentity
from plugformer.tasks.examples import RaggedRows, TextExampleTask, texts_of
from plugformer.tasks.labels import class_labels, refuse_unlabelled
from plugformer.tasks.loss import for_head, token_loss


class Classification(TextExampleTask):
    """Text classification: predict one label for each text.

    Data sets such as SNLI mark unlabelled rows with -1. Where the labels look like that, the data is refused, unless
    `minus_one` says that -1 is a class.
    """

    graph_safe = prefetch_safe = True
    comparable_options = ("minus_one",)
    metric_names = {"accuracy": "higher", "val_loss": "lower"}
    fields: ClassVar[tuple[str, ...]] = ("text",)

    def __init__(
        self, data: Data, tokenizer: Tokenizer, length: int, base: Tree | None, *, minus_one: bool = False
    ) -> None:
        examples = self.read(data, *self.fields, "label")
        self.labels, ids = class_labels([(e.values[-1], e.where) for e in examples], self.training_size, base)
        if not minus_one:
            refuse_unlabelled(self.labels.names, ids, examples, self.training_size)
        self.notes += self.labels.notes
        texts = texts_of(examples, len(self.fields))
        self.fit(tokenizer, length, texts)
        if "pair" in self.fields:
            tokenizer.reserve("separator")
        encodings = self.encode(examples, texts, "examples")
        self.inputs, self.segments = RaggedRows([e.ids for e in encodings]), RaggedRows([e.segments for e in encodings])
        self.lengths, self.targets = self.inputs.lengths, torch.tensor(ids)

    def model_settings(self) -> dict[str, Any]:
        return super().model_settings() | {"head": {"labels": self.labels.names}}

    def model_defaults(self) -> dict[str, Any]:
        return {"architecture": "encoder_only", "head": "classifier"}

    def check(self, model: Any) -> None:
        self.check_input(model, "classify")
        self.labels.check(model, pools=True, usual="classifier")

    def metric_identity(self, metric: str) -> MetricIdentity:
        return MetricIdentity(metric, self.held_out_hash)

    def collate(self, indices: Tensor) -> Batch:
        inputs, mask = self.inputs.padded(indices)
        segments, _ = self.segments.padded(indices)
        return {"inputs": inputs, "mask": mask, "segments": segments, "targets": self.targets[indices]}

    def loss(self, model: Forward, batch: Batch) -> Loss:
        out = self.forward(model, batch, **for_head(model, batch["targets"]))
        return token_loss(out, batch, accuracy=True)


class PairClassification(Classification):
    """Sentence-pair classification, as in natural language inference: one label for two texts read together."""

    fields = ("text", "pair")
