"""What a family needs to know about a model of ours in order to write its config."""

from typing import Any

from plugformer.components.architectures import Model
from plugformer.registry.contracts.attention import Heads


class Facts:
    """Read from a stack's first layer, with a guess wherever the model has no such thing.

    Guesses are safe: the framework rebuilds a model from the config, and refuses the export if the two differ.
    """

    def __init__(self, model: Model, stack: int = -1) -> None:
        self.model, self.spec, self.stack = model, model.spec, model.spec.stacks[stack]
        self.layer, self.depth = self.stack.layers[0], len(self.stack.layers)
        block, width = model.stacks[stack].layers[0], max(1, self.spec.dim // self.layer.heads)
        plain = Heads(self.layer.heads, self.layer.heads, width, width, width)
        self.heads = model.stacks[stack].wirings[0].attention.heads or plain
        up = getattr(getattr(block, "feedforward", None), "up", None)
        self.hidden: int = getattr(up, "out_features", 4 * self.spec.dim)
        self.eps: float = self.option("norm", "eps", 1e-5)
        self.attention_dropout: float = self.option("attention", "dropout", 0.0)
        self.tied: bool = self.spec.head.options.get("tied", True)
        self.origin: dict[str, Any] = model.origin.get("huggingface", {}) if isinstance(model.origin, dict) else {}

    def option(self, slot: str, name: str, default: Any = None, layer: int = 0) -> Any:
        choice = getattr(self.stack.layers[layer], slot)
        return default if choice is None else choice.options.get(name, default)

    def padding(self, default: int) -> int:
        """The `pad_token_id` that the model came with, for the families that must have one."""
        stored: int | None = self.origin.get("pad_token_id")
        return default if stored is None else stored
