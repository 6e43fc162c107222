"""The kinds of component: the contract of each, and what its constructor may ask for."""

from dataclasses import dataclass

from torch import nn

from plugformer.registry.contracts.attention import Attention
from plugformer.registry.contracts.backend import Backend
from plugformer.registry.contracts.callback import Callback
from plugformer.registry.contracts.data import Data
from plugformer.registry.contracts.decoding import Decoding, Processor
from plugformer.registry.contracts.importer import Importer, ModelFamily
from plugformer.registry.contracts.modifier import Modifier
from plugformer.registry.contracts.parametrization import Parametrization
from plugformer.registry.contracts.parts import Architecture, Block, Embedding, FeedForward, Head, Init
from plugformer.registry.contracts.pattern import Pattern
from plugformer.registry.contracts.positional import Positional
from plugformer.registry.contracts.scan import Scan
from plugformer.registry.contracts.tokenizer import Tokenizer
from plugformer.registry.contracts.training import Optimizer, Schedule, Task
from plugformer.registry.errors import ConfigError, suggest


@dataclass(frozen=True)
class Kind:
    name: str
    contract: type
    provides: tuple[str, ...] = ()
    """Arguments that the framework passes, by name, to a constructor that lists them before its `*`."""
    shared: tuple[str, ...] = ()
    """Options that keep their value when one component of this kind is swapped for another."""
    on_request: tuple[str, ...] = ()
    """Like `provides`, but passed only to a parameter with no default. These were added later, so an older plugin
    may use one of their names for something else."""
    listed_as: str | None = None
    """For a kind of which any number may be turned on, the key that lists them."""

    def key_for(self, name: str) -> str:
        """The key under which a component's options go."""
        return self.name if self.listed_as is None else f"{self.listed_as}.{name}"

    def choosing(self, name: str) -> str:
        """The override that puts a component in a model."""
        return f"{self.key_for(name)}={name if self.listed_as is None else 'true'}"


PLACE = ("layer", "depth", "causal", "vocab_size")


KINDS = {
    kind.name: kind
    for kind in (
        Kind("architecture", Architecture, ("embedding", "stacks", "head")),
        Kind(
            "attention",
            Attention,
            ("dim", "heads", "causal", "norm"),
            shared=("bias", "out_bias", "scale", "head_dim", "dropout", "qk_norm"),
            on_request=("layer", "depth", "vocab_size"),
        ),
        Kind(
            "modifier",
            Modifier,
            ("dim", "heads", "kv_heads", "head_dim", "value_dim", "owns_keys", "norm", *PLACE),
            listed_as="modifiers",
        ),
        Kind("pattern", Pattern),
        Kind("backend", Backend, ("backends",)),
        Kind("scan", Scan),
        Kind("positional", Positional, ("dim", "heads", "head_dim", "max_length", "causal")),
        Kind("norm", nn.Module, ("dim",), shared=("eps",)),
        Kind("activation", nn.Module, ("dim",)),
        Kind("feedforward", FeedForward, ("dim", "activation", "gated"), shared=("bias", "dropout"), on_request=PLACE),
        Kind(
            "block", Block, ("dim", "attention", "cross_attention", "feedforward", "norm", "dropout"), on_request=PLACE
        ),
        Kind("embedding", Embedding, ("dim", "vocab_size")),
        Kind(
            "head",
            Head,
            ("dim", "vocab_size", "embedding", "norm", "activation", "gated", "causal"),
            on_request=("blocks",),
        ),
        Kind("init", Init, ("dim", "depth")),
        Kind("parametrization", Parametrization, shared=("base_dim", "base_heads")),
        Kind("decoding", Decoding),
        Kind("processor", Processor, listed_as="processors"),
        Kind("task", Task, ("data", "tokenizer", "length", "base")),
        Kind("data", Data),
        Kind("tokenizer", Tokenizer),
        Kind("optimizer", Optimizer),
        Kind("schedule", Schedule),
        Kind("callback", Callback, listed_as="callbacks"),
        Kind("importer", Importer),
        Kind("family", ModelFamily, ("config", "architecture", "source")),
    )
}
LISTS = {kind.listed_as: kind.name for kind in KINDS.values() if kind.listed_as}
"""The kind under each key that holds a list, as in `modifiers.NAME=true`."""
UNCHOSEN = ("importer", "family", "scan")
"""The kinds that have no key. Each registered one is asked in turn, or is named by something else."""


def kind_named(name: str) -> Kind:
    if name not in KINDS:
        raise ConfigError(f"'{name}' is not a kind of component. {suggest(name, KINDS)}")
    return KINDS[name]
