"""Loss masking for chat: a conversation as tokens in its chat template, with labels on the assistant's turns only."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from plugformer.data.readers.conversations import CONTINUES
from plugformer.registry.contracts.parts import IGNORED
from plugformer.registry.contracts.tokenizer import Message, Tokenizer
from plugformer.registry.errors import InputError

MERGED_TOKENS = 2
"""How many of a prompt's last tokens may change once the reply follows, as a space merges with the next word."""


class LabelledRow(NamedTuple):
    ids: list[int]
    labels: list[int]
    """Each id where it is to be learnt, and IGNORED elsewhere."""


class Ending(NamedTuple):
    """How the template ends a reply."""

    closing: list[int]
    """What follows the reply's text, up to and including the token that ends its turn."""
    trailing: int
    """How many tokens the template puts after those."""
    added: list[int]
    """EOS, if the template has no token to end a turn, which would leave the model no way to stop."""


class LossMasker:
    """Finds each reply by rendering the chat template with and without it, so any template works unchanged."""

    def __init__(self, tokenizer: Tokenizer, joins: bool) -> None:
        """With `joins`, a completion is joined directly to its prompt, without the template."""
        self.tokenizer, self.joins = tokenizer, joins

    @cached_property
    def ending(self) -> Ending:
        """Found as the common suffix of two transcripts that differ only in their reply.

        The replies are "a" and "s", since even a character vocabulary has the letters of "assistant".
        """
        tokenizer = self.tokenizer
        try:
            one, other = (tokenizer.transcript([_turn("user", "a"), _turn("assistant", reply)]) for reply in "as")
        except InputError as error:
            raise InputError(f"the chat template cannot be written. {error}") from None
        suffix_length = _common_prefix_length(one[::-1], other[::-1])
        after = one[len(one) - suffix_length :]
        if ends := [index for index, token in enumerate(after, 1) if token in tokenizer.special_ids]:
            return Ending(after[: ends[0]], len(after) - ends[0], [])
        return Ending([*after, tokenizer.reserve("eos")], 0, [tokenizer.reserve("eos")])

    def rows(self, messages: Sequence[Message]) -> list[LabelledRow]:
        """One row, or more if the template rewrites earlier turns, so that each reply follows its real prompt."""
        if self.is_joined(messages):
            prompt, reply = self.tokenizer.prompt(messages[0]["content"]), self.tokenizer.encode(messages[1]["content"])
            reply.append(self.tokenizer.reserve("eos"))
            return [LabelledRow(prompt + reply, [IGNORED] * len(prompt) + reply)]
        rows: list[LabelledRow] = []
        for index, message in enumerate(messages):
            if index and message["role"] == "assistant" and message.get("weight", 1):
                ids, start = self._up_to_reply(messages[: index + 1])
                if not message["content"].strip() and len(ids) - start <= len(self.ending.closing):
                    raise InputError(
                        f"message {index + 1} would teach an empty reply: it has no text, and the template shows "
                        'nothing else of it, such as a tool call. Give it "weight": 0, or use a model with tools.'
                    )
                last = rows[-1].ids if rows else None
                extends_last_row = last is not None and len(last) <= start and ids[: len(last)] == last
                labels = rows.pop().labels if extends_last_row else []
                rows.append(LabelledRow(ids, labels + [IGNORED] * (start - len(labels)) + ids[start:]))
        return rows

    def is_joined(self, messages: Sequence[Message]) -> bool:
        return self.joins and len(messages) == 2 and bool(messages[1].get(CONTINUES))

    def _up_to_reply(self, messages: Sequence[Message]) -> tuple[list[int], int]:
        """The ids up to the end of the last turn, and where its reply starts."""
        ending = self.ending
        prompt, whole = self.tokenizer.chat(messages[:-1]), self.tokenizer.transcript(messages)
        if (start := _common_prefix_length(prompt, whole)) >= len(prompt) - MERGED_TOKENS:
            return whole[: len(whole) - ending.trailing] + ending.added, start
        # The template's generation prompt differs from how it writes a finished turn. Train on what inference will use.
        return prompt + self.tokenizer.encode(messages[-1]["content"]) + ending.closing, len(prompt)


def _turn(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def _common_prefix_length(one: list[int], other: list[int]) -> int:
    return next((i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))
