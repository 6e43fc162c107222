"""Turning tokens into text as they arrive."""

from collections.abc import Callable, Sequence

from plugformer.registry.contracts.tokenizer import UNFINISHED, Tokenizer


class TextStream:
    """Passes each new piece of text to `write`, holding a character back until all its bytes have come.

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
