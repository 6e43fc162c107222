"""A conversation as tokens, and which of them are its replies."""

from collections.abc import Sequence
from typing import NamedTuple

from plugformer.data.conversations import CONTINUES
from plugformer.registry.contracts.parts import IGNORED
from plugformer.registry.contracts.tokenizer import Message, Tokenizer

MERGED_TOKENS = 2
"""A reply's first characters may merge with so many tokens before it, as a word does with a space."""


class Labelled(NamedTuple):
    ids: list[int]
    labels: list[int]
    """Each id where it is to be learnt, and IGNORED elsewhere."""


class Turns:
    """Finds replies by comparing what the template gives with and without them, so it needs no marks in it."""

    def __init__(self, tokenizer: Tokenizer, joins: bool) -> None:
        """With `joins`, a completion follows straight on from its prompt."""
        self.tokenizer, self.joins = tokenizer, joins
        one, other = (tokenizer.transcript([_turn("user", "a"), _turn("assistant", reply)]) for reply in ("a", "s"))
        after = one[len(one) - _shared(one[::-1], other[::-1]) :]
        ends = [index for index, token in enumerate(after) if token in tokenizer.special_ids]
        self.added = [] if ends else [tokenizer.reserve("eos")]
        """A template with no token to end a turn would leave the model no way to stop."""
        self.closing = after[: ends[0] + 1] if ends else after + self.added
        """What follows a reply, up to and with the token that ends its turn."""
        self.trailing = len(after) + len(self.added) - len(self.closing)

    def rows(self, messages: Sequence[Message]) -> list[Labelled]:
        """One row, or more if the template rewrites earlier turns, so that each reply follows its real prompt."""
        if self.is_joined(messages):
            prompt, reply = self.tokenizer.prompt(messages[0]["content"]), self.tokenizer.encode(messages[1]["content"])
            reply.append(self.tokenizer.reserve("eos"))
            return [Labelled(prompt + reply, [IGNORED] * len(prompt) + reply)]
        rows: list[Labelled] = []
        for index, message in enumerate(messages):
            if index and message["role"] == "assistant" and message.get("weight", 1):
                ids, start = self._up_to_reply(messages[: index + 1])
                carries_on = rows and len(rows[-1].ids) <= start and ids[: len(rows[-1].ids)] == rows[-1].ids
                labels = rows.pop().labels if carries_on else []
                rows.append(Labelled(ids, labels + [IGNORED] * (start - len(labels)) + ids[start:]))
        return rows

    def is_joined(self, messages: Sequence[Message]) -> bool:
        return self.joins and len(messages) == 2 and bool(messages[1].get(CONTINUES))

    def _up_to_reply(self, messages: Sequence[Message]) -> tuple[list[int], int]:
        """The ids up to the end of the last turn, and where its reply starts."""
        prompt, whole = self.tokenizer.chat(messages[:-1]), self.tokenizer.transcript(messages)
        if (start := _shared(prompt, whole)) >= len(prompt) - MERGED_TOKENS:
            return whole[: len(whole) - self.trailing] + self.added, start
        # The template asks for a reply in another way than it shows one. The model will be asked.
        return prompt + self.tokenizer.encode(messages[-1]["content"]) + self.closing, len(prompt)


def _turn(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def _shared(one: list[int], other: list[int]) -> int:
    """How many first tokens are the same."""
    return next((i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))
