"""From a user's text to the ids that a model reads, and from generated ids back to streamed text."""

import logging
from collections.abc import Callable, Sequence

from plugformer.components.architectures import Model
from plugformer.data.tokenizers import Ids
from plugformer.registry.contracts.tokenizer import UNFINISHED, Encoding, Tokenizer
from plugformer.registry.errors import InputError
from plugformer.registry.limits import LONGEST_INPUT

log = logging.getLogger("plugformer")


def tokenizer_of(model: Model) -> Tokenizer:
    return Ids(size=model.spec.vocab_size) if model.tokenizer is None else model.tokenizer


def within_context_length(model: Model, encoding: Encoding, text: str, truncate: bool) -> Encoding:
    """An encoding that the model's first stack can read. A longer one is refused, or truncated on request.

    A sentence model's limit is the length at which its own library cuts a text. Reading on would give another vector.
    """
    limit, length = model.stacks[0].limit or LONGEST_INPUT, len(encoding.ids)
    trained_limit = min(limit, tokenizer_of(model).trained_length or limit)
    if not length:
        raise InputError(f"The input {text!r} gives no tokens.")
    if length <= trained_limit:
        return encoding
    reads = f"reads at most {limit:,}" if trained_limit == limit else f"was trained on at most {trained_limit:,}"
    problem = f"The input that starts {text[:30]!r} has {length:,} tokens, and this model {reads}."
    if not truncate:
        raise InputError(f"{problem} Shorten it, or add --truncate.")
    log.warning("%s Its end is left out.", problem)
    return encoding.cut(trained_limit)


class TextStream:
    """Streaming detokenisation: passes each new piece of text to `write`, once its characters are complete.

    Tokens are decoded together with the `context` before them, since a word's spacing can depend on it.
    """

    def __init__(
        self, tokenizer: Tokenizer, context: Sequence[int] = (), write: Callable[[str], None] | None = None
    ) -> None:
        self.tokenizer, self.context, self.write = tokenizer, list(context), write
        self.start = len(tokenizer.text(context))
        self.tokens: list[int] = []
        self.text = ""

    def add(self, tokens: Sequence[int]) -> None:
        self.tokens += tokens
        whole = self.tokenizer.text(self.context + self.tokens)[self.start :].rstrip(UNFINISHED)
        if len(whole) > len(self.text):
            if self.write is not None:
                self.write(whole[len(self.text) :])
            self.text = whole

    def finish(self, tokens: Sequence[int]) -> str:
        """The text of the finished `tokens`. Beam search streams nothing on the way, so all of it may be new."""
        self.add(tokens[len(self.tokens) :])
        return self.text
