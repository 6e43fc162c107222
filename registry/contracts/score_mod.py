"""A pointwise change to attention scores (FlexAttention's `score_mod`), with the per-token data that it reads."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from torch import Tensor

Rule = Callable[[Tensor, Mapping[str, Tensor], Mapping[str, Tensor]], Tensor]
"""(score, query, key) to a new score. `query` and `key` map names to tensors that broadcast with `score`."""


@dataclass(frozen=True)
class ScoreMod:
    """A pointwise change to attention scores (FlexAttention's `score_mod`), with the per-token data that it reads.

    In a backend's `Request`, the data includes "position" and "head", and each tensor is [batch or 1, query heads or 1,
    length].
    """

    rule: Rule
    """`rule(score, query, key)` gives the new score. `query` and `key` map names to tensors that broadcast with it."""
    query_data: Mapping[str, Tensor] = field(default_factory=dict)
    """Tensors by name, each [batch, heads or 1, queries]."""
    key_data: Mapping[str, Tensor] = field(default_factory=dict)
    """Tensors by name, each [batch, key heads or query heads or 1, keys]."""
    captures_gradients: bool = False
    """Whether the rule closes over a tensor that needs a gradient. The framework sets this."""

    def apply(self, scores: Tensor) -> Tensor:
        """Apply the rule to [batch, heads, queries, keys]. The result has the same shape and dtype."""
        query = {name: data[:, :, :, None] for name, data in self.query_data.items()}
        key = {name: data[:, :, None] for name, data in self.key_data.items()}
        return self.rule(scores, query, key).to(scores.dtype).expand(scores.shape)

    def map(self, of_query: Callable[[Tensor], Tensor], of_key: Callable[[Tensor], Tensor]) -> "ScoreMod":
        return replace(
            self,
            query_data={name: of_query(data) for name, data in self.query_data.items()},
            key_data={name: of_key(data) for name, data in self.key_data.items()},
        )

    def part(self, queries: slice, keys: slice) -> "ScoreMod":
        """The same rule for one tile: a range of the queries and of the keys."""
        query_data = {name: data[:, :, queries] for name, data in self.query_data.items()}
        key_data = {name: data[:, :, keys] for name, data in self.key_data.items()}
        return replace(self, query_data=query_data, key_data=key_data)

    def tensors(self) -> list[Tensor]:
        return [*self.query_data.values(), *self.key_data.values()]
