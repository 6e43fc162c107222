"""What each layer's attention is connected to."""

from dataclasses import dataclass

from plugformer.components.cache.layouts import Ring
from plugformer.registry.contracts.attention import Attention, Shapes
from plugformer.registry.contracts.backend import Backend
from plugformer.registry.contracts.pattern import Pattern, Reach
from plugformer.registry.contracts.positional import Positional
from plugformer.registry.contracts.sight import Sight, Span


@dataclass(frozen=True, eq=False)
class Wiring:
    path: str
    attention: Attention
    cross_attention: Attention | None
    causal: bool
    pattern: Pattern | None
    """None when it excludes nothing."""
    rotation: Positional | None
    bias: Positional | None
    backend: Backend
    backend_name: str
    group: int
    """Equal for the layers of a stack that share pattern, positional and backend, and so their plans."""

    def sight(self, queries: Span, keys: Span, offset: int | None, counted: bool) -> Sight:
        return Sight(queries, keys, self.causal, self.pattern, self.bias, offset, counted)

    def history(self) -> Shapes:
        return self.attention.history()

    def state(self) -> Shapes:
        return self.attention.state()

    def ring(self, max_length: int, marked: bool = False) -> Reach | None:
        """The pattern's reach, if caching only that saves room. Any old token may be seen by a marked one."""
        if self.pattern is None or (marked and self.pattern.reads_marks):
            return None
        reach = self.pattern.reach()
        return reach if reach is not None and Ring.size(reach) < max_length else None
