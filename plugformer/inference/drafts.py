"""Guessing the next few tokens cheaply, for speculative decoding."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from plugformer.registry.contracts.decoding import Session


class Drafter(ABC):
    @abstractmethod
    def guess(self, generated: Tensor, count: int, ended: list[bool]) -> Tensor:
        """Up to `count` tokens to follow each row of `generated`, as [rows, n]. Rows that have ended may get any."""


class PromptLookup(Drafter):
    """Finds a row's last few tokens earlier in its text, and guesses what followed them there (Saxena 2023)."""

    def __init__(self, inputs: list[list[int]], ngram: int) -> None:
        self.ngram, self.read = ngram, 0
        self.texts: list[list[int]] = [[] for _ in inputs]
        self.follows: list[dict[tuple[int, ...], int]] = [{} for _ in inputs]
        """For each row, where the token after each n-gram's latest occurrence stands."""
        self._append(inputs)

    def guess(self, generated: Tensor, count: int, ended: list[bool]) -> Tensor:
        self._append(generated[:, self.read :].tolist())
        self.read = generated.shape[1]
        rows = [[0] * count if done else self._continuation(row, count) for row, done in enumerate(ended)]
        return generated.new_tensor(rows) if all(rows) else generated[:, :0]

    def _append(self, rows: list[list[int]]) -> None:
        for text, follows, tokens in zip(self.texts, self.follows, rows, strict=True):
            for token in tokens:
                follows.update({tuple(text[-size:]): len(text) for size in range(1, self.ngram + 1)})
                text.append(token)

    def _continuation(self, row: int, count: int) -> list[int]:
        text = self.texts[row]
        for size in range(self.ngram, 0, -1):
            if (start := self.follows[row].get(tuple(text[-size:]))) is not None:
                # A match near the end runs into its own guess, which is how a repeating text would go on.
                return [text[start + step % (len(text) - start)] for step in range(count)]
        return []


class DraftModel(Drafter):
    """A smaller model's greedy tokens. Its session is taken back to where its last guess went wrong."""

    def __init__(self, session: Session) -> None:
        self.session = session

    def guess(self, generated: Tensor, count: int, ended: list[bool]) -> Tensor:
        session, settled = self.session, generated.to(self.session.generated.device)
        shared = min(session.generated.shape[1], settled.shape[1] - 1)
        agreed = int((session.generated[:, :shared] == settled[:, :shared]).all(0).cumprod(0).sum())
        session.rewind(session.generated.shape[1] - agreed)
        tokens = [session.extend_many(settled[:, agreed:])[:, -1].argmax(-1)]
        while len(tokens) < count:
            tokens.append(session.extend(tokens[-1]).argmax(-1))
        return torch.stack(tokens, 1).to(generated.device)
