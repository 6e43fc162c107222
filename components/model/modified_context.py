"""The context of a layer that has modifiers. It applies them around the attention's own calls."""

from collections.abc import Callable
from typing import Any, Literal

from torch import Tensor

from plugformer.components.cache.kv_cache import LayerCache
from plugformer.components.cache.layouts import Keys
from plugformer.components.model.context import SelfContext
from plugformer.components.model.forward_pass import Pass
from plugformer.components.model.wiring import Attached, Wiring
from plugformer.registry.contracts.attention import Tensors
from plugformer.registry.contracts.positional import Rotation
from plugformer.registry.contracts.score_mod import ScoreMod
from plugformer.registry.errors import ConfigError

HANDED_OVER_BY = {
    "query": 'context.modify("query", query, x)',
    "key": 'context.modify("key", key, x)',
    "value": 'context.recall with a tensor named "value"',
    "scores": "context.attend or context.scores",
    "output": "context.attend or context.weigh",
}


class ModifiedContext(SelfContext):
    def __init__(
        self, shared: Pass, wiring: Wiring, cache: LayerCache | None, keys: Keys | None, rotation: Rotation | None
    ) -> None:
        super().__init__(shared, wiring, cache, keys, rotation)
        self.modified = frozenset([stage for attached in wiring.modifiers for stage in attached.changes])
        self.reached: list[str] = []
        self.x: Tensor | None = None
        self.mods: list[ScoreMod] | None = None

    def finish(self) -> None:
        """Refuse a modifier that the attention passed by. Borrowed keys and values were modified in their own layer."""
        for stage, call in HANDED_OVER_BY.items():
            if (
                stage in self.modified
                and stage not in self.reached
                and not (self.borrows and stage in ("key", "value"))
            ):
                raise ConfigError(
                    f"modifiers.{self._changing(stage)[0].name} would do nothing to the {stage} of {self.path}: "
                    f"{type(self.wiring.attention).__name__} never calls {call}."
                )

    def modify(self, stage: Literal["query", "key", "value"], tensor: Tensor, x: Tensor) -> Tensor:
        self.x = x
        self.reached.append(stage)
        for attached in self._changing(stage):
            tensor = getattr(attached.modifier, f"modify_{stage}")(tensor, x, self._for(attached)).to(tensor.dtype)
        return tensor

    def recall(self, x: Tensor, project: Callable[[Tensor], Tensors]) -> Tensors:
        self.x, new = x, project(x)
        if "value" in new and "value" not in self.reached:
            new = new | {"value": self.modify("value", new["value"], x)}
        return super().recall(x, lambda _: new)

    def score_mods(self) -> list[ScoreMod]:
        if self.mods is None:  # once, since a modifier may move its state on, and an attention may attend twice
            self.reached.append("scores")
            self.mods = [
                each.modifier.modify_scores(self._input(), self._for(each)) for each in self._changing("scores")
            ]
        return self.mods

    def attend(self, query: Tensor, key: Tensor, value: Tensor, *, return_lse: bool = False, **options: Any) -> Any:
        with_lse = return_lse or any(attached.modifier.needs_lse for attached in self.wiring.modifiers)
        result = super().attend(query, key, value, return_lse=with_lse, **options)
        out, lse = result if with_lse else (result, None)
        out = self._output(out, lse)
        return (out, lse) if return_lse else out

    def weigh(self, weights: Tensor, value: Tensor, *, dropout: float = 0.0) -> Tensor:
        return self._output(super().weigh(weights, value, dropout=dropout), None)

    def _output(self, out: Tensor, lse: Tensor | None) -> Tensor:
        self.reached.append("output")
        for attached in self._changing("output"):
            if lse is None and attached.modifier.needs_lse:
                raise ConfigError(
                    f"modifiers.{attached.name} needs a softmax's denominator, and {self.path} makes its own weights."
                )
            out = attached.modifier.modify_output(out, lse, self._input(), self._for(attached)).to(out.dtype)
        return out

    def _changing(self, stage: str) -> list[Attached]:
        return [attached for attached in self.wiring.modifiers if stage in attached.changes]

    def _input(self) -> Tensor:
        if self.x is None:
            raise ConfigError(f"Modifiers need the input of {self.path}. It must call {HANDED_OVER_BY['query']}.")
        return self.x

    def _for(self, attached: Attached) -> "ModifierContext":
        return ModifierContext(self, attached)


class ModifierContext(SelfContext):
    """What one modifier is given: the layer's view, with a history and a state of its own."""

    def __init__(self, layer: SelfContext, attached: Attached) -> None:
        super().__init__(layer.shared, layer.wiring, layer.cache, layer.keys, layer.rotation)
        self.layout, self.stored = layer.layout, layer.stored
        self.owner, self.prefix = attached.modifier, f"{attached.name}."

    def recall(self, x: Tensor, project: Callable[[Tensor], Tensors]) -> Tensors:
        return self.with_past(project(x), self.prefix)
