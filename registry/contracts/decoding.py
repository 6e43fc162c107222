"""The decoding contract: from logits to sequences, with no view of the model."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from plugformer.registry.errors import ConfigError


@dataclass(frozen=True)
class Generation:
    tokens: list[int]
    """The new ids, a final EOS included."""
    score: float
    """Their summed log-probability over their count (to the power `length_penalty`, for a beam)."""


class Session(ABC):
    """A batch of sequences being generated. Its logits have already been through the processors."""

    logits: Tensor
    """[rows, vocabulary] in float32, for each row's next token."""
    prompts: Tensor
    """[rows, length]: what came before the new tokens, with -1 as padding on the left."""
    generated: Tensor
    """[rows, steps so far]."""
    inputs: list[list[int]]
    """What the caller gave for each row: its prompt or, for an encoder-decoder, its source."""
    max_new_tokens: int
    eos: tuple[int, ...]

    @abstractmethod
    def extend(self, tokens: Tensor) -> Tensor:
        """Append one token to each row, and return the next `logits`."""

    @abstractmethod
    def reorder(self, parents: Tensor) -> None:
        """Make row i a copy of row `parents[i]`. The number of rows may change."""

    @abstractmethod
    def sample(self, logits: Tensor) -> Tensor:
        """Draw one token per row. Each row has its own random stream, so the rest of the batch cannot affect it."""

    @abstractmethod
    def emit(self, tokens: Tensor) -> None:
        """Announce one final token per row, for streaming."""

    def extend_many(self, tokens: Tensor) -> Tensor:
        """Append [rows, n] tokens in one pass, and return the logits after each of them, [rows, n, vocabulary]."""
        return torch.stack([self.extend(column) for column in tokens.unbind(1)], 1)

    def rewind(self, steps: int) -> Tensor:
        """Take back the last `steps` generated tokens of every row, and return the `logits` as they then are."""
        raise NotImplementedError

    def ends(self, tokens: Tensor) -> Tensor:
        """Which of `tokens` are an EOS."""
        ended = torch.zeros_like(tokens, dtype=torch.bool)
        for token in self.eos:
            ended |= tokens == token
        return ended


class Processor(ABC):
    """Edits logits before a decoder sees them."""

    @abstractmethod
    def __call__(self, logits: Tensor, session: Session) -> Tensor:
        """[rows, vocabulary] to the same shape. It may work in place."""


class Decoding:
    """Override `choose` to pick one token at a time, or `decode` to search."""

    log_probabilities = False
    """If true, logits are normalised before the processors run, so that a search can sum them."""

    def choose(self, logits: Tensor, session: Session) -> Tensor:
        """[rows, vocabulary] to one token per row."""
        raise NotImplementedError(f"{type(self).__name__} defines neither choose nor decode.")

    def decode(self, session: Session) -> list[Generation]:
        """One result per row that the session starts with."""
        total = session.logits.new_zeros(len(session.logits))
        lengths = torch.zeros_like(total, dtype=torch.long)
        done = torch.zeros_like(total, dtype=torch.bool)
        stuck = torch.zeros_like(done)
        while True:
            scores = session.logits.log_softmax(-1)
            tokens = self.choose(session.logits, session)
            total += scores.gather(1, tokens[:, None])[:, 0].masked_fill(done, 0)
            stuck |= session.logits.gather(1, tokens[:, None])[:, 0].isneginf() & ~done
            lengths += ~done
            done |= session.ends(tokens)
            session.emit(tokens)
            if session.generated.shape[1] + 1 == session.max_new_tokens or (session.eos and done.all()):
                break
            session.extend(tokens)
        if stuck.any():
            raise ConfigError("There was no token to choose: the processors forbid every one.")
        rows = torch.cat([session.generated, tokens[:, None]], 1).tolist()
        return [Generation(row[:n], s / n) for row, n, s in zip(rows, lengths.tolist(), total.tolist(), strict=True)]
