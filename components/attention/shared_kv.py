"""Grouped-query attention that saves on keys and values, by sharing them between layers or with each other."""

from typing import Any

from torch import Tensor

from plugformer.components.attention.heads import split_heads
from plugformer.components.attention.softmax import GroupedQuery
from plugformer.registry.contracts.attention import Context, Shapes, Tensors
from plugformer.registry.contracts.parts import Factory
from plugformer.registry.errors import ConfigError
from plugformer.registry.options import Index


class SharedKV(GroupedQuery):
    """Cross-layer KV sharing: the layers after `source` attend over its keys and values (YOCO, Sun et al. 2024).

    They have no key or value weights, and no cache. Up to `source`, it is `gqa`. Layers with different patterns may
    name different sources, as in Gemma 4.
    """

    graph_safe = True

    def __init__(self, dim: int, heads: int, norm: Factory, layer: int, *, source: Index = 0, **options: Any) -> None:
        super().__init__(dim, heads, norm, **options)
        self.source = source if layer > source else None
        if self.source is not None:
            del self.key, self.key_norm, self.value

    def history(self) -> Shapes:
        return super().history() if self.source is None else {}

    def keys_and_values(self, x: Tensor, context: Context) -> Tensors:
        if self.source is None:
            return super().keys_and_values(x, context)
        seen = context.recall_from(self.source)
        if any(name not in seen or seen[name].shape[1::2] != shape for name, shape in super().history().items()):
            raise ConfigError(
                f"attention.source={self.source} needs that layer to have {self.heads.key_value} key and value heads "
                f"of width {self.heads.key_width}, as those that read it do."
            )
        return seen


class KeyAsValue(GroupedQuery):
    """K = V attention: one projection gives both the keys and the values (Gemma 4, 2026).

    The values are taken before the keys' norm and rotation. In all else it is `gqa`.
    """

    graph_safe = plain_attend = True

    def __init__(self, dim: int, heads: int, norm: Factory, **options: Any) -> None:
        super().__init__(dim, heads, norm, **options)
        del self.value

    def project(self, x: Tensor, context: Context) -> Tensors:
        value = split_heads(self.key(x), self.heads.key_value)
        return {"key": context.rotate(context.modify("key", self.key_norm(value), x)), "value": value}
