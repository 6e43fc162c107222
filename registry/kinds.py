"""The kinds of component: the contract of each, and what its constructor may ask for."""

from dataclasses import dataclass

from torch import nn

from plugformer.registry.contracts.attention import Attention
from plugformer.registry.contracts.backend import Backend
from plugformer.registry.contracts.data import Data
from plugformer.registry.contracts.decoding import Decoding, Processor
from plugformer.registry.contracts.importer import Importer
from plugformer.registry.contracts.parts import Architecture, Block, Embedding, FeedForward, Head, Init
from plugformer.registry.contracts.pattern import Pattern
from plugformer.registry.contracts.positional import Positional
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


KINDS = {
    kind.name: kind
    for kind in (
        Kind("architecture", Architecture, ("embedding", "stacks", "head")),
        Kind(
            "attention",
            Attention,
            ("dim", "heads", "causal", "norm"),
            shared=("bias", "out_bias", "scale", "head_dim", "dropout", "qk_norm"),
        ),
        Kind("pattern", Pattern),
        Kind("backend", Backend, ("backends",)),
        Kind("positional", Positional, ("dim", "heads", "head_dim", "max_length", "causal")),
        Kind("norm", nn.Module, ("dim",), shared=("eps",)),
        Kind("activation", nn.Module, ("dim",)),
        Kind("feedforward", FeedForward, ("dim", "activation", "gated"), shared=("bias", "dropout")),
        Kind("block", Block, ("dim", "attention", "cross_attention", "feedforward", "norm", "dropout")),
        Kind("embedding", Embedding, ("dim", "vocab_size")),
        Kind("head", Head, ("dim", "vocab_size", "embedding", "norm", "activation", "gated", "causal")),
        Kind("init", Init, ("dim", "depth")),
        Kind("decoding", Decoding),
        Kind("processor", Processor),
        Kind("task", Task, ("data", "tokenizer", "length", "base")),
        Kind("data", Data),
        Kind("tokenizer", Tokenizer),
        Kind("optimizer", Optimizer),
        Kind("schedule", Schedule),
        Kind("importer", Importer),
    )
}


def kind_named(name: str) -> Kind:
    if name not in KINDS:
        raise ConfigError(f"'{name}' is not a kind of component. {suggest(name, KINDS)}")
    return KINDS[name]
