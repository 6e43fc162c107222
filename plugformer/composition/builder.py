"""Building a model from its spec: the model with its embedding and head, then each stack and its layers."""

from collections.abc import Callable, Container
from collections.abc import Set as AbstractSet
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import nn

from plugformer.components.architectures import Model
from plugformer.components.model.network import Construction
from plugformer.components.model.stack import Stack
from plugformer.components.model.wiring import Attached, Wiring, claim_plain_attend, stateful_modules
from plugformer.components.seeds import stream
from plugformer.components.weights import skip_init
from plugformer.composition.holding import WHOLE, Holder, layer_matrices, matrices_of
from plugformer.composition.parametrize import parametrize
from plugformer.composition.spec import Choice, LayerSpec, ModelSpec, StackSpec
from plugformer.registry.catalog import Registry
from plugformer.registry.contracts.attention import Attention
from plugformer.registry.contracts.backend import Backend
from plugformer.registry.contracts.modifier import Modifier
from plugformer.registry.contracts.parts import Block, Blocks, Factory, StackRole
from plugformer.registry.contracts.pattern import Pattern
from plugformer.registry.contracts.positional import Positional
from plugformer.registry.contracts.scan import Scan
from plugformer.registry.errors import ConfigError, PlugformerError, PluginError
from plugformer.registry.kinds import KINDS


def assemble(spec: ModelSpec, registry: Registry, seed: int = 0, holder: Holder = WHOLE) -> Model:
    """The model with its `Linear` and `Table` weights undrawn: follow with `initialise`, or load weights."""

    def bare_outline(other: ModelSpec) -> Model:
        with torch.device("meta"):
            return Builder(other, registry, seed).model()

    with skip_init():
        return parametrize(Builder(spec, registry, seed).model(holder), bare_outline, registry)


def outline(spec: ModelSpec, registry: Registry) -> Model:
    """The model on the meta device. Every constructor has run, so an invalid composition has been refused."""
    with torch.device("meta"):
        return assemble(spec, registry)


class Builder:
    """Constructs one model's parts from their choices."""

    def __init__(self, spec: ModelSpec, registry: Registry, seed: int) -> None:
        self.spec, self.registry, self.seed = spec, registry, seed
        self.patterns: dict[Choice, Pattern] = {}
        self.backends: dict[Choice, Backend] = {}
        self.modifiers_built: set[str] = set()
        self.scans = plain_scans(registry)

    def model(self, holder: Holder = WHOLE) -> Model:
        spec = self.spec
        architecture = self.registry["architecture"].find(spec.architecture.name).cls
        # An architecture's own constructor may read or change the layers' weights, so the holder must wait for it.
        roles, at_once = architecture.roles, holder if architecture.__init__ is Model.__init__ else WHOLE
        embedding = self.create("embedding", spec.embedding, "embedding")
        stacks = {r.name: StackBuilder(self, r, s, at_once).stack() for r, s in zip(roles, spec.stacks, strict=True)}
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
        if at_once is not holder:
            for layer, matrices in layer_matrices(model).items():
                holder.take(layer, matrices)
        model.spec, model.eos, model.max_new_tokens = spec, spec.eos, spec.max_new_tokens
        model.vocab_size, model.stop_strings = spec.vocab_size, spec.stop_strings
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
            spec = StackSpec(
                name=f"head.blocks{next(made)}",
                own=replace(layer, dropout=0.0),
                layers=(layer,) * depth,
                input_norm=False,
            )
            return StackBuilder(self, role, spec).stack(embeds=False)

        return make

    def create(self, kind: str, choice: Choice, path: str, **provided: Any) -> Any:
        """Construct a part. It may ask for the model's sizes, and for what is `provided`.

        Whatever the constructor draws is seeded by `path`, and the caller's random state is left alone.
        """
        sizes = {"dim": self.spec.dim, "vocab_size": self.spec.vocab_size, "max_length": self.spec.max_length}
        try:
            with stream(self.seed, "construction", path):
                return self.registry[kind].find(choice.name).create(choice.options, **(sizes | provided))
        except PlugformerError:
            raise
        except (ValueError, AssertionError, OverflowError) as error:  # how a plugin's constructor usually refuses
            raise ConfigError(f"{KINDS[kind].choosing(choice.name)} cannot be built: {error}") from error

    def parts(self, layer: LayerSpec, path: str) -> dict[str, Any]:
        """What a component needs to make norms and activations of its own."""

        def factory(kind: str, choice: Choice) -> Factory:
            made = count()
            return lambda dim: self.create(kind, choice, f"{path}.{kind}{next(made)}", dim=dim)

        gated = self.registry["activation"].find(layer.activation.name).declares.gated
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
    return {name: e.create_with_defaults() for name, e in entries if not e.needs and not e.required}


def plain_scans(registry: Registry) -> dict[str, Scan]:
    """Each kernel for linear recurrences that needs no option, by name."""
    return {name: e.create_with_defaults() for name, e in registry["scan"].items() if not e.required}


class StackBuilder:
    """Constructs a stack: its layers, and the wiring that joins each attention to its other parts."""

    def __init__(self, builder: Builder, role: StackRole, spec: StackSpec, holder: Holder = WHOLE) -> None:
        self.builder, self.role, self.spec, self.holder = builder, role, spec, holder
        self.positionals: dict[str, Positional] = {}
        self.positional_names: dict[tuple[object, ...], str] = {}
        self.groups: dict[tuple[object, ...], int] = {}

    def stack(self, embeds: bool = True) -> Stack:
        own, dim = self.spec.own, self.builder.spec.dim
        layers, wirings = zip(*(self.layer(i, layer) for i, layer in enumerate(self.spec.layers)), strict=True)
        embedded = any("embedding" in positional.provides() for positional in self.positionals.values())
        if embeds and not embedded and own.positional is not None:
            self.positional(own.positional, own.heads, dim // own.heads, {"embedding"})
        norm = self.builder.parts(own, self.spec.name)["norm"]
        final_norm = norm(dim) if layers[-1].final_norm else None
        input_norm = norm(dim) if self.spec.input_norm else None
        return Stack(layers, wirings, self.positionals, input_norm, final_norm, own.dropout, self.spec.loops, embeds)

    def layer(self, index: int, spec: LayerSpec) -> tuple[Block, Wiring]:
        builder, path = self.builder, f"{self.spec.name}.layers.{index}"

        def part(kind: str, slot: str, choice: Choice, **provided: Any) -> Any:
            where = f"{path}.{slot}"
            place = {"layer": index, "depth": len(self.spec.layers), "causal": self.role.causal, "heads": spec.heads}
            return builder.create(kind, choice, where, **(place | builder.parts(spec, where) | provided))

        attention: Attention = part("attention", "attention", spec.attention)
        if (scan := attention.scan_kernel) != "auto":
            builder.registry["scan"].find(scan, "attention.kernel")
        modifiers = self.modifiers(spec, attention, partial(part, "modifier"))
        cross = None
        if spec.cross_attention is not None:
            cross = part("attention", "cross_attention", spec.cross_attention, causal=False)
        feedforward = part("feedforward", "feedforward", spec.feedforward)
        sublayers = {"attention": attention, "cross_attention": cross, "feedforward": feedforward}
        block = part("block", "block", spec.block, dropout=spec.dropout, **sublayers)
        self.holder.take(block, matrices_of(block))

        heads, width = spec.heads, builder.spec.dim // spec.heads
        if attention.heads is not None:
            heads, width = attention.heads.query, attention.heads.rotary_width
        positional = self.positional(spec.positional, heads, width, attention.uses) if spec.positional else None
        used = frozenset() if positional is None else positional.provides() & attention.uses
        rotation, bias = (positional if use in used else None for use in ("rotation", "bias"))
        pattern = builder.pattern(spec.pattern) if spec.pattern else None
        group = self.groups.setdefault((id(pattern), id(rotation), id(bias), spec.backend), len(self.groups))
        return block, Wiring(
            path=path,
            attention=attention,
            cross_attention=cross,
            causal=self.role.causal,
            pattern=pattern,
            rotation=rotation,
            bias=bias,
            heads=heads,
            backend=builder.backend(spec.backend),
            backend_name=spec.backend.name,
            group=group,
            index=index,
            block_name=spec.block.name,
            modifiers=modifiers,
            stateful=stateful_modules(block, attention),
            plain_attend=claim_plain_attend(attention, cross),
            scans=builder.scans,
        )

    def modifiers(self, spec: LayerSpec, attention: Attention, create: Callable[..., Modifier]) -> tuple[Attached, ...]:
        """Build a layer's modifiers, and make them children of its attention."""
        attached: dict[str, Attached] = {}
        for choice in spec.modifiers:
            entry, shape = self.builder.registry["modifier"].find(choice.name), attention.heads
            changes = entry.cls.changes()
            if shape is None or changes - attention.modifiable:
                raise ConfigError(
                    f"modifiers.{choice.name} changes the {min(changes - attention.modifiable or changes)}, which "
                    f"attention={spec.attention.name} does not allow. Use another attention, such as gqa."
                )
            if changes <= {"key", "value"} and not attention.history():
                continue  # it takes an earlier layer's, which have been modified there
            self.builder.modifiers_built.add(choice.name)
            name = _free_name(entry.name, attached)
            sizes = {"heads": shape.query, "kv_heads": shape.key_value, "owns_keys": bool(attention.history())}
            sizes |= {"head_dim": shape.key_width, "value_dim": shape.value_width}
            attached[name] = Attached(name, create(f"attention.modifiers.{name}", choice, **sizes), changes)
        if attached:
            attention.add_module("modifiers", nn.ModuleDict({name: each.modifier for name, each in attached.items()}))
        return tuple(attached.values())

    def positional(self, choice: Choice, heads: int, head_dim: int, uses: AbstractSet[str]) -> Positional | None:
        """One instance for all the layers that would construct it alike; None if nothing of it would be used."""
        entry = self.builder.registry["positional"].find(choice.name)
        if not entry.cls.provides() & uses:
            return None
        provided = {"heads": heads, "head_dim": head_dim, "causal": self.role.causal}
        key = (choice, *(provided[name] for name in entry.needs if name in provided))
        if key not in self.positional_names:
            name = _free_name(entry.name, self.positionals)
            path = f"{self.spec.name}.positionals.{name}"
            self.positional_names[key] = name
            self.positionals[name] = self.builder.create("positional", choice, path, **provided)
        return self.positionals[self.positional_names[key]]


def _free_name(name: str, taken: Container[str]) -> str:
    """A key for an `nn.ModuleDict`, which refuses the names of its own attributes."""
    while name in taken or hasattr(nn.ModuleDict, name):
        name += "_"
    return name
