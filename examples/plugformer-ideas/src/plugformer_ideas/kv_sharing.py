from typing import Any

from torch import Tensor

import plugformer


class CrossLayerAttention(plugformer.SoftmaxAttention):
    """One layer in `every` makes keys and values, and those after it attend over the same (Brandon et al. 2024)."""

    graph_safe = True
    check_with = ({}, {"kv_heads": 2})

    def __init__(
        self,
        dim: int,
        heads: int,
        norm: plugformer.Factory,
        layer: int,
        *,
        every: plugformer.Count = 2,
        kv_heads: plugformer.Count | None = None,
        **options: Any,
    ) -> None:
        super().__init__(dim, heads, kv_heads, norm, **options)
        self.lender = layer - layer % every if layer % every else None
        if self.lender is not None:
            del self.key, self.key_norm, self.value

    def history(self) -> dict[str, tuple[int, ...]]:
        return super().history() if self.lender is None else {}

    def keys_and_values(self, x: Tensor, context: plugformer.Context) -> dict[str, Tensor]:
        if self.lender is None:
            return super().keys_and_values(x, context)
        seen = context.recall_from(self.lender)
        if "key" not in seen or seen["key"].shape[1::2] != (self.heads.key_value, self.heads.key_width):
            raise plugformer.ConfigError(f"attention=kv_sharing needs layer {self.lender} to have the same key heads.")
        return seen
