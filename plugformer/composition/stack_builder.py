"""Constructing a stack: its layers, and the wiring that joins each attention to its other parts."""

from collections.abc import Callable, Container
from collections.abc import Set as AbstractSet
from functools import partial
from typing import Any

from torch import nn

from plugformer.components.model.stack import Stack
from plugformer.components.model.wiring import Attached, Wiring, claim_plain_attend, stateful_modules
from plugformer.composition.part_builder import PartBuilder
from plugformer.composition.spec import Choice, LayerSpec, StackSpec
from plugformer.registry.contracts.attention import Attention
from plugformer.registry.contracts.modifier import Modifier
from plugformer.registry.contracts.parts import Block, StackRole
from plugformer.registry.contracts.positional import Positional
from plugformer.registry.errors import ConfigError


class StackBuilder:
    def __init__(self, builder: PartBuilder, role: StackRole, spec: StackSpec) -> None:
        self.builder, self.role, self.spec = builder, role, spec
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
