"""Constructing single parts from their choices."""

from itertools import count
from typing import Any

from plugformer.components.seeds import stream
from plugformer.composition.spec import Choice, LayerSpec, ModelSpec
from plugformer.registry.catalog import Registry
from plugformer.registry.contracts.backend import Backend
from plugformer.registry.contracts.parts import Factory
from plugformer.registry.contracts.pattern import Pattern
from plugformer.registry.contracts.scan import Scan
from plugformer.registry.errors import ConfigError, PlugformerError
from plugformer.registry.kinds import KINDS


class PartFactory:
    """Constructs one model's parts, and keeps those that its layers share."""

    def __init__(self, spec: ModelSpec, registry: Registry, seed: int) -> None:
        self.spec, self.registry, self.seed = spec, registry, seed
        self.patterns: dict[Choice, Pattern] = {}
        self.backends: dict[Choice, Backend] = {}
        self.modifiers_built: set[str] = set()
        self.scans = plain_scans(registry)

    def create(self, kind: str, choice: Choice, path: str, **provided: Any) -> Any:
        """Construct a part. It may ask for the model's sizes, and for what is `provided`.

        Whatever the constructor draws is seeded by `path`, and the caller's random state is left alone.
        """
        sizes = {"dim": self.spec.dim, "vocab_size": self.spec.vocab_size, "max_length": self.spec.max_length}
        try:
            with stream(self.seed, "construction", path):
                return self.registry[kind].find(choice.name).create(choice.options, **(sizes | provided))
        except PlugformerError:
            raise
        except (ValueError, AssertionError, OverflowError) as error:  # how a plugin's constructor usually refuses
            raise ConfigError(f"{KINDS[kind].choosing(choice.name)} cannot be built: {error}") from error

    def parts(self, layer: LayerSpec, path: str) -> dict[str, Any]:
        """What a component needs to make norms and activations of its own."""

        def factory(kind: str, choice: Choice) -> Factory:
            made = count()
            return lambda dim: self.create(kind, choice, f"{path}.{kind}{next(made)}", dim=dim)

        gated = self.registry["activation"].find(layer.activation.name).declares.gated
        return {
            "norm": factory("norm", layer.norm),
            "activation": factory("activation", layer.activation),
            "gated": gated,
        }

    def pattern(self, choice: Choice) -> Pattern | None:
        if choice not in self.patterns:
            self.patterns[choice] = self.create("pattern", choice, "pattern")
        return None if self.patterns[choice].unrestricted else self.patterns[choice]

    def backend(self, choice: Choice) -> Backend:
        if choice not in self.backends:
            others = {}
            if "backends" in self.registry["backend"].find(choice.name).needs:
                others = plain_backends(self.registry)
            self.backends[choice] = self.create("backend", choice, "backend", backends=others)
        return self.backends[choice]


def plain_backends(registry: Registry) -> dict[str, Backend]:
    """Each backend that computes attention itself and needs no option, by name."""
    entries = registry["backend"].items()
    return {name: e.create_with_defaults() for name, e in entries if not e.needs and not e.required}


def plain_scans(registry: Registry) -> dict[str, Scan]:
    """Each kernel for linear recurrences that needs no option, by name."""
    return {name: e.create_with_defaults() for name, e in registry["scan"].items() if not e.required}
