"""From a spec to a model."""

from dataclasses import replace
from itertools import count

import torch

from plugformer.components.architectures import Model
from plugformer.components.model.network import Construction
from plugformer.components.model.stack import Stack
from plugformer.components.weights import skip_init
from plugformer.composition.parametrize import parametrize
from plugformer.composition.part_builder import PartBuilder
from plugformer.composition.spec import LayerSpec, ModelSpec, StackSpec
from plugformer.composition.stack_builder import StackBuilder
from plugformer.registry.catalog import Registry
from plugformer.registry.contracts.parts import Blocks, StackRole
from plugformer.registry.errors import ConfigError, PluginError


def assemble(spec: ModelSpec, registry: Registry, seed: int = 0) -> Model:
    """The model with its `Linear` and `Table` weights undrawn: follow with `initialise`, or load weights."""

    def bare_outline(other: ModelSpec) -> Model:
        with torch.device("meta"):
            return Builder(other, registry, seed).model()

    with skip_init():
        return parametrize(Builder(spec, registry, seed).model(), bare_outline, registry)


def outline(spec: ModelSpec, registry: Registry) -> Model:
    """The model on the meta device. Every constructor has run, so an invalid composition has been refused."""
    with torch.device("meta"):
        return assemble(spec, registry)


class Builder(PartBuilder):
    def model(self) -> Model:
        spec = self.spec
        roles = self.registry["architecture"].find(spec.architecture.name).cls.roles
        embedding = self.create("embedding", spec.embedding, "embedding")
        stacks = {role.name: StackBuilder(self, role, s).stack() for role, s in zip(roles, spec.stacks, strict=True)}
        asked = {choice.name for stack in spec.stacks for layer in stack.layers for choice in layer.modifiers}
        if idle := asked - self.modifiers_built:
            raise ConfigError(
                f"modifiers.{min(idle)} would do nothing: its layers have no keys or values of their own."
            )
        parts = self.parts(spec.stacks[-1].own, "head")
        parts["blocks"] = self.blocks(roles[-1], spec.stacks[-1].own)
        head = self.create("head", spec.head, "head", embedding=embedding, causal=roles[-1].causal, **parts)
        model = self.create("architecture", spec.architecture, "", embedding=embedding, stacks=stacks, head=head)
        if not isinstance(model, Model):
            raise PluginError(f"architecture={spec.architecture.name} must be a subclass of plugformer.Model.")
        model.spec, model.eos, model.max_new_tokens = spec, spec.eos, spec.max_new_tokens
        model.vocab_size = spec.vocab_size
        model.construction = Construction({path: type(module) for path, module in model.named_modules()})
        if spec.start_token is not None:
            model.start_token = spec.start_token
        model.decoding = self.create("decoding", spec.decoding, "decoding")
        model.processors = [self.create("processor", choice, "processors") for choice in spec.processors]
        return model

    def blocks(self, role: StackRole, layer: LayerSpec) -> Blocks:
        """The factory by which a head makes layers of its own. They have no cross-attention, and add no positions."""
        made, layer = count(), replace(layer, cross_attention=None)

        def make(depth: int) -> Stack:
            if depth < 1:
                raise ConfigError(f"head={self.spec.head.name} asks for {depth} blocks. It needs at least one.")
            spec = StackSpec(f"head.blocks{next(made)}", False, replace(layer, dropout=0.0), (layer,) * depth)
            return StackBuilder(self, role, spec).stack(embeds=False)

        return make
