"""The kinds of component: the contract of each, and what its constructor may ask for."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal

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
    _: KW_ONLY
    part_of: Literal["model", "run"] | None
    """Whether its key is a model key or a run key. None: it has no key, and the framework picks among its parts."""
    summary: str
    """One sentence on what a part of this kind does."""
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
        Kind(
            "architecture",
            Architecture,
            part_of="model",
            summary="Joins the embedding, the stacks of layers and the head, and decides which stacks are causal.",
            provides=("embedding", "stacks", "head"),
        ),
        Kind(
            "attention",
            Attention,
            part_of="model",
            summary="Mixes information between tokens, by softmax attention or by a recurrence.",
            provides=("dim", "heads", "causal", "norm"),
            shared=("bias", "out_bias", "scale", "head_dim", "dropout", "qk_norm"),
            on_request=("layer", "depth", "vocab_size"),
        ),
        Kind(
            "modifier",
            Modifier,
            part_of="model",
            summary="Changes the queries, keys, values, scores or output of any softmax attention.",
            provides=("dim", "heads", "kv_heads", "head_dim", "value_dim", "owns_keys", "norm", *PLACE),
            listed_as="modifiers",
        ),
        Kind(
            "pattern",
            Pattern,
            part_of="model",
            summary="Says which keys each query may attend to: the attention mask, apart from causality and padding.",
        ),
        Kind(
            "backend",
            Backend,
            part_of="model",
            summary="Computes softmax attention with a particular kernel, without changing the result.",
            provides=("backends",),
        ),
        Kind(
            "scan",
            Scan,
            part_of=None,
            summary="Computes a linear recurrence with a particular kernel, without changing the result.",
        ),
        Kind(
            "positional",
            Positional,
            part_of="model",
            summary="Encodes positions, by an added embedding, a rotation of queries and keys, or an attention bias.",
            provides=("dim", "heads", "head_dim", "max_length", "causal"),
        ),
        Kind(
            "norm",
            nn.Module,
            part_of="model",
            summary="Normalises each token's vector.",
            provides=("dim",),
            shared=("eps",),
        ),
        Kind(
            "activation",
            nn.Module,
            part_of="model",
            summary="Applies the nonlinearity inside a feed-forward layer, with or without a gate.",
            provides=("dim",),
        ),
        Kind(
            "feedforward",
            FeedForward,
            part_of="model",
            summary="Transforms each token on its own, as an MLP or a mixture of experts does.",
            provides=("dim", "activation", "gated"),
            shared=("bias", "dropout"),
            on_request=PLACE,
        ),
        Kind(
            "block",
            Block,
            part_of="model",
            summary="Joins a layer's attention, feed-forward, norms and residual connections.",
            provides=("dim", "attention", "cross_attention", "feedforward", "norm", "dropout"),
            on_request=PLACE,
        ),
        Kind(
            "embedding",
            Embedding,
            part_of="model",
            summary="Turns the model's inputs, such as token ids or images, into vectors.",
            provides=("dim", "vocab_size"),
        ),
        Kind(
            "head",
            Head,
            part_of="model",
            summary="Turns the last layer's vectors into logits or other outputs.",
            provides=("dim", "vocab_size", "embedding", "norm", "activation", "gated", "causal"),
            on_request=("blocks",),
        ),
        Kind(
            "init",
            Init,
            part_of="model",
            summary="Draws the initial weights of every linear layer and embedding.",
            provides=("dim", "depth"),
        ),
        Kind(
            "parametrization",
            Parametrization,
            part_of="model",
            summary="Scales initial weights, outputs and learning rates with the model's size, as muP does.",
            shared=("base_dim", "base_heads"),
        ),
        Kind(
            "decoding",
            Decoding,
            part_of="model",
            summary="Chooses the next tokens during generation.",
        ),
        Kind(
            "processor",
            Processor,
            part_of="model",
            summary="Edits the logits during generation, before the next token is chosen.",
            listed_as="processors",
        ),
        Kind(
            "task",
            Task,
            part_of="run",
            summary="Makes the batches, and defines the loss and the metrics.",
            provides=("data", "tokenizer", "length", "base"),
        ),
        Kind(
            "data",
            Data,
            part_of="run",
            summary="Reads a source of text, tokens or labelled examples.",
        ),
        Kind(
            "tokenizer",
            Tokenizer,
            part_of="run",
            summary="Turns text into token ids and back.",
        ),
        Kind(
            "optimizer",
            Optimizer,
            part_of="run",
            summary="Updates the weights from their gradients.",
        ),
        Kind(
            "schedule",
            Schedule,
            part_of="run",
            summary="Sets the learning rate at each step after the warm-up.",
        ),
        Kind(
            "callback",
            Callback,
            part_of="run",
            summary="Observes a run as it trains, for example to log its metrics.",
            listed_as="callbacks",
        ),
        Kind(
            "importer",
            Importer,
            part_of=None,
            summary="Opens, and may export, models in another library's format.",
        ),
        Kind(
            "family",
            ModelFamily,
            part_of=None,
            summary="Maps one architecture of another library, with its weights, to plugformer's parts.",
            provides=("config", "architecture", "source"),
        ),
    )
}
LISTS = {kind.listed_as: kind.name for kind in KINDS.values() if kind.listed_as}
"""The kind under each key that holds a list, as in `modifiers.NAME=true`."""


def kind_named(name: str) -> Kind:
    if name not in KINDS:
        raise ConfigError(f"'{name}' is not a kind of component. {suggest(name, KINDS)}")
    return KINDS[name]
