"""From a spec to a model."""

from collections.abc import Set as AbstractSet
from itertools import count
from typing import Any

import torch
from torch import nn

from plugformer.components.architectures import Model
from plugformer.components.model.stack import Stack
from plugformer.components.model.wiring import Wiring
from plugformer.components.seeds import stream
from plugformer.components.weights import Linear, Table, skip_init
from plugformer.composition.spec import Choice, LayerSpec, ModelSpec, StackSpec
from plugformer.registry.catalog import Registry
from plugformer.registry.contracts.attention import Attention
from plugformer.registry.contracts.backend import Backend
from plugformer.registry.contracts.parts import Block, Factory, StackRole
from plugformer.registry.contracts.pattern import Pattern
from plugformer.registry.contracts.positional import Positional
from plugformer.registry.errors import ConfigError, PlugformerError, PluginError


def assemble(spec: ModelSpec, registry: Registry, seed: int = 0) -> Model:
    """The model with its `Linear` and `Table` weights undrawn: follow with `initialise`, or load weights."""
    with skip_init():
        return Builder(spec, registry, seed).model()


def outline(spec: ModelSpec, registry: Registry) -> Model:
    """The model on the meta device. Every constructor has run, so an invalid composition has been refused."""
    with torch.device("meta"):
        return assemble(spec, registry)


def initialise(model: Model, registry: Registry, seed: int, only: set[str] | None = None) -> Model:
    """Draw each weight (or those named in `only`) from the seed and its own path, whatever else the model holds."""
    spec: ModelSpec = model.spec
    depths = {stack.name: len(stack.layers) for stack in spec.stacks}
    entry = registry["init"].find(spec.init.name)
    for path, module in model.named_modules():
        if isinstance(module, Linear | Table) and (only is None or f"{path}.weight" in only):
            init = entry.create(spec.init.options, dim=spec.dim, depth=depths.get(path.split(".")[0], 1))
            with stream(seed, "weights", path), torch.no_grad():
                if module.std is None:
                    init.fill(module.weight, module.role)
                else:
                    module.weight.normal_(std=module.std)
    return model


class Builder:
    def __init__(self, spec: ModelSpec, registry: Registry, seed: int) -> None:
        self.spec, self.registry, self.seed = spec, registry, seed
        self.patterns: dict[Choice, Pattern] = {}
        self.backends: dict[Choice, Backend] = {}

    def model(self) -> Model:
        spec = self.spec
        roles = self.registry["architecture"].find(spec.architecture.name).cls.roles
        embedding = self.create("embedding", spec.embedding, "embedding")
        stacks = {role.name: StackBuilder(self, role, s).stack() for role, s in zip(roles, spec.stacks, strict=True)}
        parts = self.parts(spec.stacks[-1].own, "head")
        head = self.create("head", spec.head, "head", embedding=embedding, causal=roles[-1].causal, **parts)
        model = self.create("architecture", spec.architecture, "", embedding=embedding, stacks=stacks, head=head)
        if not isinstance(model, Model):
            raise PluginError(f"architecture={spec.architecture.name} must be a subclass of plugformer.Model.")
        model.spec, model.eos, model.max_new_tokens = spec, spec.eos, spec.max_new_tokens
        model.vocab_size = spec.vocab_size
        model.built_from = {path: type(module) for path, module in model.named_modules()}
        if spec.start_token is not None:
            model.start_token = spec.start_token
        model.decoding = self.create("decoding", spec.decoding, "decoding")
        model.processors = [self.create("processor", choice, "processors") for choice in spec.processors]
        return model

    def create(self, kind: str, choice: Choice, path: str, **provided: Any) -> Any:
        """Whatever the constructor draws is seeded by `path`, and the caller's random state is left alone."""
        sizes = {"dim": self.spec.dim, "vocab_size": self.spec.vocab_size, "max_length": self.spec.max_length}
        try:
            with stream(self.seed, "construction", path):
                return self.registry[kind].find(choice.name).create(choice.options, **(sizes | provided))
        except PlugformerError:
            raise
        except (ValueError, AssertionError) as error:  # how a plugin's constructor usually refuses
            raise ConfigError(f"{kind}={choice.name} cannot be built: {error}") from error

    def parts(self, layer: LayerSpec, path: str) -> dict[str, Any]:
        """What a component needs to make norms and activations of its own."""

        def factory(kind: str, choice: Choice) -> Factory:
            made = count()
            return lambda dim: self.create(kind, choice, f"{path}.{kind}{next(made)}", dim=dim)

        gated = getattr(self.registry["activation"].find(layer.activation.name).cls, "gated", False)
        return {
            "norm": factory("norm", layer.norm),
            "activation": factory("activation", layer.activation),
            "gated": gated,
        }

    def pattern(self, choice: Choice) -> Pattern | None:
        if choice not in self.patterns:
            self.patterns[choice] = self.create("pattern", choice, "pattern")
        return None if self.patterns[choice].unrestricted else self.patterns[choice]

    def backend(self, choice: Choice) -> Backend:
        if choice not in self.backends:
            others = {}
            if "backends" in self.registry["backend"].find(choice.name).needs:
                others = plain_backends(self.registry)
            self.backends[choice] = self.create("backend", choice, "backend", backends=others)
        return self.backends[choice]


def plain_backends(registry: Registry) -> dict[str, Backend]:
    """Each backend that computes attention itself and needs no option, by name."""
    entries = registry["backend"].items()
    return {name: e.create(e.check({}, "backend")) for name, e in entries if not e.needs and not e.required}


class StackBuilder:
    def __init__(self, builder: Builder, role: StackRole, spec: StackSpec) -> None:
        self.builder, self.role, self.spec = builder, role, spec
        self.positionals: dict[str, Positional] = {}
        self.positional_names: dict[tuple[object, ...], str] = {}
        self.groups: dict[tuple[object, ...], int] = {}

    def stack(self) -> Stack:
        own, dim = self.spec.own, self.builder.spec.dim
        layers, wirings = zip(*(self.layer(i, layer) for i, layer in enumerate(self.spec.layers)), strict=True)
        embedded = any("embedding" in positional.provides() for positional in self.positionals.values())
        if not embedded and own.positional is not None:
            self.positional(own.positional, own.heads, dim // own.heads, {"embedding"})
        norm = self.builder.parts(own, self.role.name)["norm"]
        final_norm = norm(dim) if layers[-1].final_norm else None
        input_norm = norm(dim) if self.spec.input_norm else None
        return Stack(layers, wirings, self.positionals, input_norm, final_norm, own.dropout)

    def layer(self, index: int, spec: LayerSpec) -> tuple[Block, Wiring]:
        builder, path = self.builder, f"{self.role.name}.layers.{index}"

        def part(kind: str, slot: str, choice: Choice, **provided: Any) -> Any:
            where = f"{path}.{slot}"
            return builder.create(kind, choice, where, heads=spec.heads, **builder.parts(spec, where), **provided)

        attention: Attention = part("attention", "attention", spec.attention, causal=self.role.causal)
        cross = None
        if spec.cross_attention is not None:
            cross = part("attention", "cross_attention", spec.cross_attention, causal=False)
        feedforward = part("feedforward", "feedforward", spec.feedforward)
        sublayers = {"attention": attention, "cross_attention": cross, "feedforward": feedforward}
        block = part("block", "block", spec.block, dropout=spec.dropout, **sublayers)

        heads, width = spec.heads, builder.spec.dim // spec.heads
        if attention.heads is not None:
            heads, width = attention.heads.query, attention.heads.rotary_width
        positional = self.positional(spec.positional, heads, width, attention.uses) if spec.positional else None
        used = frozenset() if positional is None else positional.provides() & attention.uses
        rotation, bias = (positional if use in used else None for use in ("rotation", "bias"))
        pattern = builder.pattern(spec.pattern) if spec.pattern else None
        group = self.groups.setdefault((id(pattern), id(rotation), id(bias), spec.backend), len(self.groups))
        backend = builder.backend(spec.backend)
        return block, Wiring(
            path, attention, cross, self.role.causal, pattern, rotation, bias, backend, spec.backend.name, group
        )

    def positional(self, choice: Choice, heads: int, head_dim: int, uses: AbstractSet[str]) -> Positional | None:
        """One instance for all the layers that would construct it alike; None if nothing of it would be used."""
        entry = self.builder.registry["positional"].find(choice.name)
        if not entry.cls.provides() & uses:
            return None
        provided = {"heads": heads, "head_dim": head_dim, "causal": self.role.causal}
        key = (choice, *(provided[name] for name in entry.needs if name in provided))
        if key not in self.positional_names:
            name = entry.name
            while name in self.positionals or hasattr(nn.ModuleDict, name):
                name += "_"
            path = f"{self.role.name}.positionals.{name}"
            self.positional_names[key] = name
            self.positionals[name] = self.builder.create("positional", choice, path, **provided)
        return self.positionals[self.positional_names[key]]
