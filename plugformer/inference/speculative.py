"""Speculative decoding: a draft model or prompt lookup guesses tokens, and one pass of the model verifies them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Annotated

import torch
from torch import Tensor

from plugformer.blueprint import create_model
from plugformer.components.architectures import Model
from plugformer.components.decoding.stepwise import Greedy, Probability, Sample
from plugformer.composition.config import configure
from plugformer.registry.contracts.decoding import Decoding, Generation, Session
from plugformer.registry.errors import ConfigError, PlugformerError
from plugformer.registry.options import Bounds, Count, NonNegative, Share

TokenCount = Annotated[int, Bounds(at_least=1, at_most=64)]
NGRAM = 3
LONGEST_PAUSE = 16
"""The most steps that go by without a guess, after guesses that were wrong from their first token."""


class Drafter(ABC):
    """A cheap source of draft tokens."""

    @abstractmethod
    def guess(self, generated: Tensor, count: int, ended: list[bool]) -> Tensor:
        """Up to `count` tokens to follow each row of `generated`, as [rows, n]. Rows that have ended may get any."""


class PromptLookup(Drafter):
    """Prompt lookup decoding: guess what followed the last n-gram where it occurred earlier (Saxena 2023)."""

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
    """A smaller model's greedy tokens. Before each draft, its KV cache is rewound to the first rejected token."""

    def __init__(self, session: Session) -> None:
        self.session = session

    def guess(self, generated: Tensor, count: int, ended: list[bool]) -> Tensor:
        session, chosen = self.session, generated.to(self.session.generated.device)
        shared = min(session.generated.shape[1], chosen.shape[1] - 1)
        agreed = int((session.generated[:, :shared] == chosen[:, :shared]).all(0).cumprod(0).sum())
        session.rewind(session.generated.shape[1] - agreed)
        tokens = [session.extend_many(chosen[:, agreed:])[:, -1].argmax(-1)]
        while len(tokens) < count:
            tokens.append(session.extend(tokens[-1]).argmax(-1))
        return torch.stack(tokens, 1).to(generated.device)


class Speculative(Decoding):
    """Speculative decoding: the tokens of `greedy`, or of `sample` at a `temperature` (Leviathan et al. 2023).

    Up to `tokens` are guessed at a time: by the `draft` model, given as `pretrained=` is, or else by looking the
    last `ngram` (3) tokens up in the text so far. Every token is still chosen from the model's own logits, and a
    guess only saves a pass when it turns out to be that choice. So a seed gives what it gives under `sample`.
    """

    check_with: tuple[dict[str, object], ...] = ({}, {"temperature": 0.5, "top_k": 5})

    def __init__(
        self,
        *,
        draft: str | Model | None = None,
        tokens: TokenCount = 10,
        ngram: TokenCount | None = None,
        temperature: NonNegative = 0.0,
        top_k: Count | None = None,
        top_p: Share = 1.0,
        min_p: Probability = 0.0,
    ) -> None:
        if draft is not None and ngram is not None:
            raise ConfigError("decoding.ngram would do nothing beside decoding.draft. Leave one of them out.")
        if not temperature and (top_k is not None or top_p < 1 or min_p):
            raise ConfigError(
                "decoding.top_k, top_p and min_p would do nothing at temperature 0. Set decoding.temperature."
            )
        self.draft, self.tokens, self.ngram = draft, tokens, ngram or NGRAM
        self.chooser = (
            Sample(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p) if temperature else Greedy()
        )
        self.strategy = self.chooser.strategy

    def decode(self, session: Session) -> list[Generation]:
        with self._drafter(session) as drafter:
            ahead = Lookahead(session, drafter, self.tokens)
            results = self.chooser.decode(ahead)
        ahead.drop_guesses()
        return results

    @contextmanager
    def _drafter(self, session: Session) -> Iterator[Drafter]:
        if self.draft is None:
            yield PromptLookup(session.inputs, self.ngram)
            return
        if isinstance(self.draft, str):  # loaded on first use, since `describe` builds decoders too
            with _draft_errors():
                self.draft = create_model(configure([]).using(pretrained=self.draft)).to(session.logits.device)
        if self.draft.vocab_size != (size := session.logits.shape[1]):
            raise ConfigError(
                f"decoding.draft has vocab_size={self.draft.vocab_size}, and the model has {size}. "
                "Choose a draft with the same tokenizer, or leave it out to look guesses up in the prompt."
            )
        with ExitStack() as stack:
            with _draft_errors():
                draft_session = stack.enter_context(self.draft.open_session(session.inputs, session.max_new_tokens))
            yield DraftModel(draft_session)


@contextmanager
def _draft_errors() -> Iterator[None]:
    """Prefix errors with `decoding.draft`, so that they are not taken to be about the main model."""
    try:
        yield
    except PlugformerError as error:
        raise type(error)(f"decoding.draft: {str(error).removeprefix('pretrained=')}") from None


class Lookahead(Session):
    """A session for `greedy` or `sample` that wraps the real one, and runs it ahead on draft tokens.

    While the decoder chooses the drafted tokens, their logits are already known. At the first that it does not choose,
    the rest are rejected and the KV cache is rewound.
    """

    def __init__(self, session: Session, drafter: Drafter, max_draft: int) -> None:
        self.session, self.drafter, self.max_draft = session, drafter, max_draft
        self.logits, self.prompts, self.generated = session.logits, session.prompts, session.generated
        self.inputs, self.max_new_tokens, self.eos = session.inputs, session.max_new_tokens, session.eos
        self.stop_strings = session.stop_strings
        self.ended = torch.zeros_like(session.logits[:, 0], dtype=torch.bool)
        self.guesses: list[tuple[Tensor, Tensor]] = []
        """The tokens that the real session is ahead by, each with the logits after it."""
        self.count, self.accepted = min(2, max_draft), 0
        """How many tokens to guess next, and how many of the last guess have been accepted."""
        self.pause, self.waiting = 0, 0
        """The length in steps of the back-off after a wholly wrong guess, and how many of those steps are left."""

    def extend(self, tokens: Tensor) -> Tensor:
        self.ended |= self.finishes(tokens)
        self.generated = torch.cat([self.generated, tokens[:, None]], 1)
        if self.guesses and ((self.guesses[0][0] == tokens) | self.ended).all():
            self.accepted += 1
            _, self.logits = self.guesses.pop(0)
            return self.logits
        count = min(self._next_count(), self.max_new_tokens - 1 - self.generated.shape[1])
        self.drop_guesses()
        guessed = self.drafter.guess(self.generated, count, self.ended.tolist()) if count else self.generated[:, :0]
        if not guessed.shape[1]:
            self.logits = self.session.extend(tokens)
            return self.logits
        self.logits, *later = self.session.extend_many(torch.cat([tokens[:, None], guessed], 1)).unbind(1)
        self.guesses = list(zip(guessed.unbind(1), later, strict=True))
        return self.logits

    def _next_count(self) -> int:
        """Verifying costs more than a plain step, so drafts grow while accepted, and pause while rejected."""
        if self.accepted or self.guesses:  # there was a draft
            some_rejected = bool(self.guesses)
            self.count = min(self.max_draft, self.accepted + 1 if some_rejected else 2 * self.accepted)
            self.pause = 0 if self.accepted else min(LONGEST_PAUSE, max(1, 2 * self.pause))
            self.waiting = self.pause
        if self.waiting:
            self.waiting -= 1
            return 0
        return self.count

    def drop_guesses(self) -> None:
        self.session.rewind(len(self.guesses))
        self.guesses, self.accepted = [], 0

    def reorder(self, parents: Tensor) -> None:
        raise ConfigError("Speculative decoding follows one sequence per row, so its rows cannot be reordered.")

    def sample(self, logits: Tensor) -> Tensor:
        return self.session.sample(logits)

    def emit(self, tokens: Tensor) -> None:
        self.session.emit(tokens)
