"""Image classification."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from plugformer.components.seeds import derive
from plugformer.composition.spec import Tree
from plugformer.data.pixels import read_image
from plugformer.data.readers.copies import example_key
from plugformer.identity.hashing import digest
from plugformer.registry.contracts.data import Data
from plugformer.registry.contracts.optional import FixedLength
from plugformer.registry.contracts.parts import ImageFormat
from plugformer.registry.contracts.training import Batch, Forward, Loss, MetricIdentity, Task
from plugformer.registry.errors import ConfigError
from plugformer.registry.options import Index
from plugformer.tasks.checks import check_one_stack, check_positions
from plugformer.tasks.examples import ExampleTask
from plugformer.tasks.labels import class_labels
from plugformer.tasks.loss import for_head, token_loss

FIELDS = ("image", "label")
CACHED_BYTES = 2**30
"""The most memory that decoded images are cached in. The rest are read from their files in each epoch."""


class ImageClassification(ExampleTask):
    """Image classification: predict one label for each image.

    For data augmentation, training moves each image by up to `shift` pixels, and mirrors half of them if `flip`.
    With `hash_images`, the images' bytes stand in for the fingerprint of a data source that has none.
    """

    graph_safe = prefetch_safe = True
    file_data = "images"
    comparable_options = ("shift", "flip", "hash_images")
    metric_names = {"accuracy": "higher", "val_loss": "lower"}
    pixels: Callable[[int], Tensor]
    patches = 1

    def __init__(
        self, data: Data, base: Tree | None, *, shift: Index = 0, flip: bool = False, hash_images: bool = True
    ) -> None:
        examples = self.read(data, *FIELDS)
        if hash_images and data.fingerprint() is None:
            self.content_hash = digest(self.content_hash, [example_key(each, FIELDS).hex() for each in examples])
        self.labels, ids = class_labels([(e.values[1], e.where) for e in examples], self.training_size, base)
        self.notes += self.labels.notes
        self.paths, self.targets = tuple(example.values[0] for example in examples), torch.tensor(ids)
        self.lengths, self.shift, self.flip = torch.zeros(len(examples)), shift, flip
        self.readers: dict[ImageFormat, Callable[[int], Tensor]] = {}

    def model_settings(self) -> dict[str, Any]:
        return {"head": {"labels": self.labels.names}}

    def model_defaults(self) -> dict[str, Any]:
        return {"architecture": "encoder_only", "embedding": "patch", "head": "classifier"}

    def check(self, model: Any) -> None:
        if model.embedding.image_format is None:
            raise ConfigError(f"embedding={model.spec.embedding.name} cannot read images. Use embedding=patch.")
        check_one_stack(model, "image")
        check_positions(model, _patch_count(model.embedding), "The image's patches")
        self.labels.check(model, pools=True, usual="classifier")

    def suited_to(self, model: Any) -> Task:
        suited = copy.copy(self)
        wanted = model.embedding.image_format
        if wanted not in self.readers:
            self.readers[wanted] = _reader(self.paths, wanted)
        suited.pixels, suited.patches = self.readers[wanted], _patch_count(model.embedding)
        return suited

    def metric_identity(self, metric: str) -> MetricIdentity:
        return MetricIdentity(metric, self.held_out_hash)

    def collate(self, indices: Tensor) -> Batch:
        return {"inputs": torch.stack([self.pixels(i) for i in indices.tolist()]), "targets": self.targets[indices]}

    def batch(self, seed: int, step: int, size: int) -> Batch:
        batch = super().batch(seed, step, size)
        generator = torch.Generator().manual_seed(derive(seed, "images", step))
        images = batch["inputs"]
        if self.shift:
            height, width = images.shape[2:]
            padded = F.pad(images, (self.shift,) * 4, mode="replicate")
            corners = torch.randint(2 * self.shift + 1, (size, 2), generator=generator).tolist()
            images = torch.stack([padded[i, :, y : y + height, x : x + width] for i, (y, x) in enumerate(corners)])
        if self.flip:
            images = torch.where(torch.rand(size, 1, 1, 1, generator=generator) < 0.5, images.flip(3), images)
        return batch | {"inputs": images}

    def loss(self, model: Forward, batch: Batch) -> Loss:
        return token_loss(model(batch["inputs"], **for_head(model, batch["targets"])), batch, accuracy=True)

    def tokens(self, batch: Batch) -> int:
        return len(batch["inputs"]) * self.patches


def _reader(paths: tuple[Path, ...], wanted: ImageFormat) -> Callable[[int], Tensor]:
    room = CACHED_BYTES // (4 * wanted.channels * wanted.height * wanted.width)
    kept = [read_image(path, wanted) for path in paths[:room]]  # a damaged file shows before training
    return lambda index: kept[index] if index < room else read_image(paths[index], wanted)


def _patch_count(embedding: object) -> int:
    return embedding.length if isinstance(embedding, FixedLength) else 1
