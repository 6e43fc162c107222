"""From a config to a model: a preset with new weights, or a checkpoint with its own."""

from dataclasses import dataclass

import torch

from plugformer.checkpoint import Checkpoint
from plugformer.components.skeleton.model import Model
from plugformer.composition.builder import assemble, initialise
from plugformer.composition.config import Config
from plugformer.composition.resolve import resolve
from plugformer.composition.spec import ModelSpec, Tree
from plugformer.registry.catalog import Registry
from plugformer.registry.errors import ConfigError


@dataclass(frozen=True)
class Blueprint:
    """All that is known about a model before any weight is allocated."""

    spec: ModelSpec
    registry: Registry
    seed: int = 0
    checkpoint: Checkpoint | None = None

    def outline(self) -> Model:
        """The model on the meta device. Every constructor has run, so an invalid composition has been refused."""
        with torch.device("meta"):
            return assemble(self.spec, self.registry)

    def create(self) -> Model:
        with torch.device("cpu"):
            model = assemble(self.spec, self.registry, self.seed)
        if self.checkpoint is None:
            return initialise(model, self.registry, self.seed)
        self.checkpoint.load_into(model)
        model.tokenizer = self.checkpoint.tokenizer
        return model.eval()


def open_pretrained(config: Config) -> Checkpoint | None:
    if (source := config.run.pretrained) is None:
        return None
    if config.preset is not None:
        raise ConfigError(f"model=... and pretrained={source} are both a base for the model. Give one of them.")
    return Checkpoint.open(source, config.registry)


def plan_model(config: Config, checkpoint: Checkpoint | None, required: Tree | None = None) -> Blueprint:
    """`required` is what a task decides about the model."""
    base = (config.preset or {}) if checkpoint is None else checkpoint.base
    spec = resolve(base, config.model_overlays, config.registry, required)
    return Blueprint(spec, config.registry, config.run.seed, checkpoint)


def create_model(config: Config) -> Model:
    return plan_model(config, open_pretrained(config)).create()
