"""What a family needs to know about a model of ours in order to write its config."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from plugformer.components.architectures import Model
from plugformer.registry.contracts.attention import Heads


class Facts:
    """Read from one layer of a stack, by default the first, with a guess wherever the model has no such thing.

    Guesses are safe: the framework rebuilds a model from the config, and refuses the export if the two differ.
    """

    def __init__(self, model: Model, stack: int = -1, index: int = 0) -> None:
        self.model, self.spec, self.stack = model, model.spec, model.spec.stacks[stack]
        self.layer, self.depth = self.stack.layers[index], len(self.stack.layers)
        self._stack, self.index, self.wiring = stack, index, model.stacks[stack].wirings[index]
        self.attention: Any = self.wiring.attention
        self.feedforward: Any = getattr(model.stacks[stack].layers[index], "feedforward", None)
        width = max(1, self.spec.dim // self.layer.heads)
        self.heads = self.wiring.attention.heads or Heads(self.layer.heads, self.layer.heads, width, width, width)
        self.hidden: int = getattr(getattr(self.feedforward, "up", None), "out_features", 4 * self.spec.dim)
        self.eps: float = self.option("norm", "eps", 1e-5)
        self.attention_dropout: float = self.option("attention", "dropout", 0.0)
        self.window: int | None = self.option("pattern", "window")
        self.tied: bool = self.spec.head.options.get("tied", True)
        self.origin: dict[str, Any] = (
            model.lineage.origin.get("huggingface", {}) if isinstance(model.lineage.origin, dict) else {}
        )

    @cached_property
    def layers(self) -> list["Facts"]:
        """The facts of each layer of the stack."""
        layers = self.model.stacks[self._stack].layers  # fewer if one was deleted, which the export will refuse
        return [Facts(self.model, self._stack, index) for index in range(min(self.depth, len(layers)))]

    def first(self, test: Callable[["Facts"], object]) -> "Facts":
        """The facts of the first layer that passes the test, or `self` if none does."""
        return next(filter(test, self.layers), self)

    def option(self, slot: str, name: str, default: Any = None, layer: int | None = None) -> Any:
        choice = getattr(self.stack.layers[self.index if layer is None else layer], slot)
        return default if choice is None else choice.options.get(name, default)

    def padding(self, default: int) -> int:
        """The `pad_token_id` that the model came with, for the families that must have one."""
        stored: int | None = self.origin.get("pad_token_id")
        return default if stored is None else stored
