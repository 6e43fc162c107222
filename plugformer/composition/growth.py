"""How much each size in a model has grown since its parametrization's base, whatever parts it is made of.

The base model is never built, since a narrower model is often invalid: its heads may not pair up, or their width may
be odd. Instead the model is outlined at twice its width. A size that doubles there has grown in step with the width.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

from torch import nn

from plugformer.composition.spec import Choice, LayerSpec, ModelSpec, Tree, kind_of
from plugformer.registry.catalog import Registry
from plugformer.registry.contracts.parametrization import Parametrization
from plugformer.registry.errors import ConfigError

Outline = Callable[[ModelSpec], nn.Module]


class Widening:
    """From the base to `model`. The width is the number of heads times a head's width, and either may have grown."""

    def __init__(
        self, model: nn.Module, spec: ModelSpec, base: Parametrization, outline: Outline, registry: Registry
    ) -> None:
        self.model, self.spec, self.outline, self.registry = model, spec, outline, registry
        heads = spec.stacks[-1].own.heads
        self.width = spec.dim / (base.base_dim or spec.dim)
        self.heads = heads / base.base_heads if base.base_heads else min(self.width, heads)

    def of(self, path: str, size: Callable[[nn.Module], float]) -> float:
        """The growth of one size of the module at `path`."""
        now, growth = size(self.model.get_submodule(path)), 1.0
        for factor, wider in self._wider_models if now else ():
            try:
                doubled = size(wider.get_submodule(path))
            except AttributeError:
                raise ConfigError(f"{self._method}, and {path} is not the same there.") from None
            # Widths are rounded, such as to multiples of 8, so the power is rounded too.
            growth *= factor ** (round(2 * math.log2(doubled / now)) / 2)
        return growth

    @cached_property
    def _wider_models(self) -> list[tuple[float, nn.Module]]:
        """One with twice the heads and one with heads twice as wide, each with how much that has really grown."""
        ways = [(self.heads, 2), (self.width / self.heads, 1)]
        try:
            return [(factor, self.outline(self._doubled(heads))) for factor, heads in ways if factor != 1]
        except ConfigError as error:
            raise ConfigError(f"{self._method}, and that is refused: {error}") from None

    @property
    def _method(self) -> str:
        name = self.spec.parametrization.name
        return f"parametrization={name} tells which weights grow by outlining the model at twice its width"

    def _doubled(self, heads: int) -> ModelSpec:
        def choice(slot: str, chosen: Choice) -> Choice:
            widths = self.registry[kind_of(slot)].find(chosen.name).declares.width_options
            pairs = ((key, 2 * value if key in widths and type(value) is int else value) for key, value in chosen.pairs)
            return replace(chosen, pairs=tuple(pairs))

        def layer(spec: LayerSpec) -> LayerSpec:
            slots: Tree = {slot: choice(slot, its) for slot, its in vars(spec).items() if isinstance(its, Choice)}
            modifiers = tuple(choice("modifier", its) for its in spec.modifiers)
            return replace(spec, heads=heads * spec.heads, modifiers=modifiers, **slots)

        stacks = (replace(s, own=layer(s.own), layers=tuple(map(layer, s.layers))) for s in self.spec.stacks)
        ends: Tree = {slot: choice(slot, getattr(self.spec, slot)) for slot in ("embedding", "head")}
        return replace(self.spec, dim=2 * self.spec.dim, stacks=tuple(stacks), **ends)
