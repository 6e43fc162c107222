"""A small model to try the laws on, with inputs for it and a way to compare its outputs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from plugformer.blueprint import Blueprint, plan_model
from plugformer.components.architectures import Model
from plugformer.components.model.network import Output
from plugformer.components.seeds import stream
from plugformer.composition.config import configure
from plugformer.conformance.comparison import TOLERANCES, Comparison, Violation, gap
from plugformer.registry.catalog import Registry
from plugformer.registry.contracts.optional import GivesExamples

VOCABULARY = 23
SIZES = ("dim=32", "heads=4", "depth=2", f"vocab_size={VOCABULARY}", "max_length=2048", "init=normal")
SHORT, LONGEST = 12, 1200
SPREAD = 0.3
"""Of the noise added to every parameter. Near-zero weights make attention uniform, which hides positional faults."""


@dataclass
class Subject:
    overrides: Sequence[str]
    registry: Registry
    device: torch.device
    dtype: torch.dtype
    trying: str = ""
    """The input in use, for the report if it fails."""
    comparisons: list[Comparison] = field(default_factory=list)
    _twins: dict[str, Model] = field(default_factory=dict)

    def blueprint(self, *changes: str) -> Blueprint:
        return plan_model(configure([*SIZES, *self.overrides, *changes], registry=self.registry), None)

    def create(self, *changes: str) -> Model:
        """A new model in eval mode. Parameters of the same name and shape are the same in all of them."""
        model = self.blueprint(*changes).create().eval()
        with torch.no_grad():
            for name, parameter in model.named_parameters():
                with stream("conformance", name):
                    parameter.add_(SPREAD * torch.randn(parameter.shape))
        return model.to(self.device, self.dtype)

    @cached_property
    def model(self) -> Model:
        return self.create()

    @cached_property
    def in_float64(self) -> "Subject":
        return Subject(self.overrides, self.registry, self.device, torch.float64)

    def on(self, backend: str) -> Model:
        if backend not in self._twins:
            self._twins[backend] = self.create(f"backend={backend}")
        return self._twins[backend]

    @property
    def takes_tokens(self) -> bool:
        return not isinstance(self.model.embedding, GivesExamples)

    @property
    def pools(self) -> bool:
        """Whether the head gives one output for a whole row, which rules out packing and the cache."""
        return self.model.head.pools

    @property
    def length(self) -> int:
        """Long enough for the widest window to fill and wrap."""
        patterns = [w.pattern for stack in self.model.stacks for w in stack.wirings if w.pattern is not None]
        reaches = [pattern.reach() for pattern in patterns]
        return min(LONGEST, max([SHORT, *(2 * (r.distance + r.leading) + 4 for r in reaches if r is not None)]))

    def inputs(self, rows: int, length: int, seed: int = 0) -> dict[str, Any]:
        """The model's arguments: tokens (or the embedding's own `example(rows)`), and a source if it reads one."""
        with stream("conformance", seed):
            if isinstance(embedding := self.model.embedding, GivesExamples):
                drawn = [embedding.example(rows) for _ in range(2)]
            else:
                drawn = [torch.randint(VOCABULARY, (rows, n)) for n in (length, length + 1)]
        drawn = [t.to(self.device, self.dtype if t.is_floating_point() else None) for t in drawn]
        return dict(zip(("inputs", "source") if self.model.reads_source else ("inputs",), drawn, strict=False))

    def attempt(self, inputs: dict[str, Any], how: str = "") -> None:
        shown = [f"{name}={_short(value)}" for name, value in inputs.items() if isinstance(value, Tensor)]
        self.trying = ", ".join([*shown, *filter(None, [how])])

    def same(self, actual: Tensor, expected: Tensor, what: str, largest: float | None = None) -> None:
        """Note that two results should be equal. The check judges them when the law has finished."""
        if actual.shape != expected.shape:
            raise Violation(f"{what}: the shapes are {list(actual.shape)} and {list(expected.shape)}")
        if expected.numel():
            largest = max(largest or float(expected.detach().abs().max()), 1e-12)
            error = gap(actual, expected, largest)
            self.comparisons.append(Comparison(what, self.trying, expected, largest, error, TOLERANCES[self.dtype]))


def per_token(out: Output) -> Tensor:
    """All that the model says about each token: its hidden vector, and its logits if the head gives it any."""
    tokenwise = out.logits.ndim == 3 and out.logits.shape[:2] == out.hidden.shape[:2]
    return torch.cat([out.hidden, out.logits], -1) if tokenwise else out.hidden


def _short(tensor: Tensor) -> str:
    if tensor.numel() > 48 or tensor.is_floating_point():
        return f"<{' x '.join(map(str, tensor.shape))} seeded values>"
    return str(tensor.long().tolist())
