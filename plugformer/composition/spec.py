"""The spec: a model in full, as frozen data. Models are built from it, and checkpoints store it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Annotated, Any

from plugformer.registry.limits import MOST_HEADS, WIDEST_MODEL
from plugformer.registry.options import Bounds, Count, Index, Rate

Tree = dict[str, Any]
"""Settings as nested plain data, the way YAML and JSON hold them."""


@dataclass(frozen=True)
class Choice:
    """A registered name, with the value of every one of its options."""

    name: str
    pairs: tuple[tuple[str, Any], ...] = ()

    @property
    def options(self) -> Tree:
        return dict(self.pairs)

    def to_data(self) -> Tree:
        return {"name": self.name, **{key: _plain(value) for key, value in self.pairs}}

    def __hash__(self) -> int:
        return hash(self.name)  # an option may be a list


STANDARD = Choice("standard")
"""The parametrization that changes nothing."""


@dataclass(frozen=True)
class LayerSpec:
    """A slot is None where the layer has no use for it, such as a pattern on an LSTM."""

    heads: Annotated[int, Bounds(at_least=1, at_most=MOST_HEADS)]
    dropout: Rate
    block: Choice
    attention: Choice
    cross_attention: Choice | None
    pattern: Choice | None
    positional: Choice | None
    backend: Choice
    norm: Choice
    activation: Choice
    feedforward: Choice
    modifiers: tuple[Choice, ...] = ()


@dataclass(frozen=True)
class StackSpec:
    name: str
    input_norm: bool
    own: LayerSpec
    """The settings at the stack's level. They serve what lies outside its layers: added positions, input dropout,
    the input and final norms, and the head."""
    layers: tuple[LayerSpec, ...]
    loops: int = 1


@dataclass(frozen=True)
class ModelSpec:
    architecture: Choice
    dim: Annotated[int, Bounds(at_least=1, at_most=WIDEST_MODEL)]
    vocab_size: Count
    max_length: Count
    embedding: Choice
    head: Choice
    init: Choice
    start_token: Index | None
    eos: Index | tuple[Index, ...] | None
    max_new_tokens: Index | None
    decoding: Choice
    processors: tuple[Choice, ...]
    stacks: tuple[StackSpec, ...]
    parametrization: Choice = STANDARD

    def to_data(self) -> Tree:
        """JSON data in the form of a preset, which resolves to this spec again.

        `loops`, `modifiers` and `parametrization` appear only where in use, so that any other model's data stays as it
        was stored.
        """
        data = {f.name: _plain(getattr(self, f.name)) for f in fields(self) if f.name not in ("processors", "stacks")}
        data["processors"] = _listed(self.processors)
        if self.parametrization == STANDARD:
            del data["parametrization"]
        common: Tree = {}
        looped = any(stack.loops > 1 for stack in self.stacks)
        for stack in reversed(self.stacks):
            own = {"depth": len(stack.layers), "input_norm": stack.input_norm, **_layer_data(stack.own)}
            own |= {"loops": stack.loops} if looped else {}
            common = common or own
            layers = {str(i): _changes(own, _layer_data(layer)) for i, layer in enumerate(stack.layers)}
            layers = {index: changes for index, changes in layers.items() if changes}
            if changes := _changes(common, own) | ({"layers": layers} if layers else {}):
                data[stack.name] = changes
        return {**{k: v for k, v in data.items() if k not in STACK_NAMES}, **common, **data}

    def choices(self) -> Iterator[tuple[str, Choice]]:
        """Each distinct component, with its kind."""
        owners: list[Any] = [self, *(layer for stack in self.stacks for layer in (stack.own, *stack.layers))]
        modifiers = (("modifier", choice) for layer in owners[1:] for choice in layer.modifiers)
        slots = ((f.name, getattr(owner, f.name)) for owner in owners for f in fields(owner))
        yield from dict.fromkeys((kind_of(slot), value) for slot, value in slots if isinstance(value, Choice))
        yield from dict.fromkeys(modifiers)
        yield from (("processor", choice) for choice in self.processors)


STACK_NAMES = ("encoder", "decoder")


def kind_of(slot: str) -> str:
    return slot.removeprefix("cross_")


def _plain(value: Any) -> Any:
    if isinstance(value, Choice):
        return value.to_data()
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value


def _listed(choices: tuple[Choice, ...]) -> Tree:
    return {choice.name: _plain(choice.options) for choice in choices}


def _layer_data(layer: LayerSpec) -> Tree:
    values = {f.name: getattr(layer, f.name) for f in fields(layer)} | {"modifiers": _listed(layer.modifiers) or None}
    return {key: _plain(value) for key, value in values.items() if value is not None}


def _changes(before: Tree, after: Tree) -> Tree:
    changes = {key: value for key, value in after.items() if before.get(key) != value}
    if gone := [name for name in before.get("modifiers", {}) if name not in after.get("modifiers", {})]:
        changes["modifiers"] = dict.fromkeys(gone, False) | changes.get("modifiers", {})
    return changes
