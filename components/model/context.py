"""The contexts of self-attention and cross-attention, which differ in where their keys come from."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from plugformer.components.cache.kv_cache import LayerCache
from plugformer.components.cache.layouts import Keys
from plugformer.components.inputs import Inputs, locate
from plugformer.components.model.connected import Connected
from plugformer.components.model.forward_pass import EncoderOutput, Pass, for_later_layers
from plugformer.components.model.key_blocks import BlocksInSight
from plugformer.components.model.layer_context import LayerContext
from plugformer.components.model.wiring import Wiring
from plugformer.registry.contracts.attention import Tensors
from plugformer.registry.contracts.key_blocks import KeyBlocks
from plugformer.registry.contracts.positional import Rotation
from plugformer.registry.contracts.score_mod import ScoreMod
from plugformer.registry.contracts.sight import Sight, Span
from plugformer.registry.errors import ConfigError, PluginError


@dataclass(frozen=True)
class Recalled:
    """A layer's keys and values, kept for cross-layer KV sharing through `recall_from`."""

    tensors: Tensors
    wiring: Wiring
    keys: Keys | None = None
    layout: int | None = None


class SelfContext(LayerContext):
    slot = "attention"
    cross: "CrossContext | None"

    def __init__(
        self, shared: Pass, wiring: Wiring, cache: LayerCache | None, keys: Keys | None, rotation: Rotation | None
    ) -> None:
        super().__init__(shared, wiring, cache)
        self.keys, self.rotation, self.owner = keys, rotation, wiring.attention
        self.layout = None if cache is None else cache.layout
        self.recalled: Tensors = {}
        self.shares_kv = self.took_keys = False

    def afresh(self, shared: Pass) -> "SelfContext":
        """A copy for recomputing the layer under activation checkpointing. Call it before this one is used."""
        copy = type(self)(shared, self.wiring, self.cache, self.keys, self.rotation)
        if self.cross is not None:
            copy.cross = CrossContext(shared, self.wiring, self.cache, self.cross.queries, self.cross.source)
        copy.connect(self.connected)
        return copy

    def connect(self, connected: Connected | None) -> None:
        self.connected = connected
        if self.cross is not None:
            self.cross.connected = connected

    def finish(self) -> None:
        """Called when the layer has run."""

    def sight(self) -> Sight:
        span, keys = self.shared.span, self.keys
        if keys is None:
            return self.wiring.sight(span, span, 0, self.shared.counted)
        return self.wiring.sight(span, keys.span, keys.offset, self.shared.counted)

    def rotate(self, x: Tensor) -> Tensor:
        return x if self.rotation is None else self.rotation(x)

    def reader_of_heads(self, mods: Sequence[ScoreMod], query: Tensor) -> str | None:
        if (positional := self.sight().positional) is not None:
            first = torch.zeros(1, 1, 1, 1, dtype=torch.long, device=query.device)
            two_heads = torch.cat([first, first], 1)
            if positional.bias(two_heads, first, first).numel() > 1:
                return f"the positional bias ({type(self.wiring.bias).__name__})"
        return super().reader_of_heads(mods, query)

    def scores(self, query: Tensor, key: Tensor, scale: float | None = None) -> Tensor:
        if self.cache is not None and self.wiring.plain_attend and self.wiring.pattern is not None:
            raise PluginError(f"{self.path} claims plain_attend, so its cached keys are in no order for `scores`.")
        return super().scores(query, key, scale)

    def key_blocks(self, size: int) -> KeyBlocks:
        if self.wiring.plain_attend:
            raise PluginError(f"{self.path} calls key_blocks, so it may not claim plain_attend.")
        if self.keys is not None and self.keys.evicts:
            raise ConfigError(
                f"{self.path} chooses among blocks of keys, but the cache keeps only those in its pattern's window. "
                "Set `keeps_all_keys = True` on the attention that caches them, or use pattern=full."
            )
        return BlocksInSight(self.sight(), len(self.shared.x), size, self.path)

    def recall(self, x: Tensor, project: Callable[[Tensor], Tensors]) -> Tensors:
        seen, self.took_keys = self.with_past(project(x)), True
        if self.shared.keeps_recalled:
            self.recalled = self.recalled | {name: for_later_layers(tensor) for name, tensor in seen.items()}
            _share_recalled(self, Recalled(self.recalled, self.wiring, self.keys, self.layout))
        return seen

    def recall_from(self, layer: int) -> Tensors:
        earlier = _recalled_by(self, layer)
        if not earlier.wiring.caches_enough_for(self.wiring):
            raise ConfigError(
                f"{self.path} takes its keys from layer {earlier.wiring.index}, whose pattern lets the cache drop "
                "keys that this layer's pattern sees. Give the two layers the same pattern."
            )
        if self.recalled and earlier.layout != self.layout:
            raise ConfigError(self._unaligned())
        self.keys, self.layout, self.shares_kv = earlier.keys, earlier.layout, True
        _share_recalled(self, replace(earlier, tensors=earlier.tensors | self.recalled))
        return dict(earlier.tensors)

    def run(self, blocks: nn.Module, x: Tensor, only: Tensor | None = None) -> Tensor:
        places = [index for index, stack in enumerate(self.wiring.inner) if stack is blocks]
        if not places:
            raise PluginError(
                f"{self.wiring.path} gives context.run a {type(blocks).__name__} that its own `blocks` did not make. "
                "Take `blocks` in the block's constructor, and pass what `blocks(n)` returned there."
            )
        stack, cache = self.wiring.inner[places[0]], None
        if self.cache is not None:
            if (done := self.stored.count(stack.path)) == len(places):
                raise PluginError(
                    f"{stack.path} runs {done + 1} times in one pass, and has a cache for {done}. Say how often it "
                    f"runs, as in blocks({len(stack.layers)}, runs={done + 1})."
                )
            self.stored.append(stack.path)
            cache = self.cache.inner[places[done]]
        out: Tensor = stack.run(x, only, self, cache)
        return out

    def with_past(self, new: Tensors, prefix: str = "") -> Tensors:
        """This chunk's tensors joined to the cached ones, whose names start with `prefix`."""
        if self.cache is None:
            return new
        if self.keys is None or any(prefix + name not in self.cache.history for name in new):
            who = f"modifiers.{prefix[:-1]}" if prefix else self.path
            declared = [name.removeprefix(prefix) for name in self.cache.history if name.startswith(prefix)]
            fix = "Define history()" if prefix else "Set its `heads`, or override history()"
            raise PluginError(f"{who} recalls {list(new)}, but its history() declares {declared}. {fix}.")
        if self.layout != self.cache.layout:
            raise ConfigError(self._unaligned())
        return {name: self.cache.join(self.keys, prefix + name, tensor) for name, tensor in new.items()}

    def _unaligned(self) -> str:
        return (
            f"{self.path} caches tensors of its own beside another layer's keys, which are cached for another "
            "pattern. Give the two layers the same pattern."
        )


class CrossContext(LayerContext):
    """Patterns, positionals and modifiers do not apply here, and the source is projected once."""

    slot = "cross_attention"

    def __init__(
        self, shared: Pass, wiring: Wiring, cache: LayerCache | None, queries: Span, source: EncoderOutput
    ) -> None:
        super().__init__(shared, wiring, cache)
        self.queries = queries
        self.source = source
        self.owner = wiring.cross_attention or wiring.attention
        self.recalled: Tensors = {}

    def sight(self) -> Sight:
        return Sight(self.queries, self.source.span)

    def rotate(self, x: Tensor) -> Tensor:
        return x

    def key_blocks(self, size: int) -> KeyBlocks:
        raise ConfigError(
            f"{self.path} calls key_blocks, but its queries lie in no block of the source. Use cross_attention=mha."
        )

    def recall(self, x: Tensor, project: Callable[[Tensor], Tensors]) -> Tensors:
        seen = {} if self.source.hidden is None else self._projected(self.source.hidden, project)
        if self.cache is not None:
            self.cache.keep_source(seen)
            seen = dict(self.cache.source)
        if self.shared.keeps_recalled:
            self.recalled = self.recalled | {name: for_later_layers(tensor) for name, tensor in seen.items()}
            _share_recalled(self, Recalled(self.recalled, self.wiring))
        return seen

    def recall_from(self, layer: int) -> Tensors:
        _share_recalled(self, earlier := _recalled_by(self, layer))
        return dict(earlier.tensors)

    def _projected(self, hidden: Tensor, project: Callable[[Tensor], Tensors]) -> Tensors:
        """Call `project` with the source's mask and documents in view, which a convolution on the keys would read."""
        span, cache = self.source.span, self.cache
        self.set_span(locate(Inputs(span.mask, span.documents), hidden, None)[0], self.source.tokens)
        self.cache = None
        projected = project(hidden)
        self.set_span(self.shared.span, self.shared.tokens)
        self.cache = cache
        return projected


def _share_recalled(context: LayerContext, recalled: Recalled) -> None:
    context.shared.exchange.put(f"{context.slot} {context.wiring.label}", recalled)


def _recalled_by(context: LayerContext, layer: int) -> Recalled:
    layer = operator.index(layer)  # a plain number, where the compiler may have made it a symbol
    if not 0 <= layer < context.wiring.index:
        raise PluginError(f"{context.path} calls recall_from({layer}), but that is not an earlier layer of its stack.")
    if not context.shared.keeps_recalled:
        raise PluginError(f"{context.path} claims plain_attend, so no keys were kept for `recall_from`.")
    recalled: Recalled | None = context.shared.exchange.get(f"{context.slot} {layer}")
    if recalled is None:
        raise ConfigError(f"{context.path} takes its keys from layer {layer}, whose {context.slot} recalls none.")
    return recalled
