"""Logits processors. Each maps [rows, vocabulary] to the same shape, and reads a row's prompt and new tokens."""

from typing import Any

import torch
from torch import Tensor

from plugformer.registry.contracts.decoding import Decoding, Processor, Session
from plugformer.registry.errors import ConfigError, brief
from plugformer.registry.options import Count, Index, Positive

STRATEGIES = ("greedy", "sample", "beam")


class RepetitionPenalty(Processor):
    """Repetition penalty: lowers the logits of tokens already seen (CTRL, Keskar et al. 2019).

    A positive logit is divided by `penalty`, and a negative one is multiplied by it.
    """

    def __init__(self, *, penalty: Positive = 1.2) -> None:
        self.penalty = penalty

    def __call__(self, logits: Tensor, session: Session) -> Tensor:
        penalised = torch.where(logits > 0, logits / self.penalty, logits * self.penalty)
        return torch.where(_token_mask(_history(session), logits), penalised, logits)


class NoRepeatNgram(Processor):
    """N-gram blocking: forbids any token that would repeat an n-gram of `size` tokens (Paulus et al. 2018)."""

    def __init__(self, *, size: Count = 3) -> None:
        self.size = size

    def __call__(self, logits: Tensor, session: Session) -> Tensor:
        history = _history(session)
        if history.shape[1] < self.size:
            return logits
        ngrams = history.unfold(1, self.size, 1)
        repeats = (ngrams[..., :-1] == ngrams[:, -1:, 1:]).all(-1) & (ngrams[..., 0] >= 0)
        return logits.masked_fill(_token_mask(ngrams[..., -1].masked_fill(~repeats, -1), logits), -torch.inf)


class MinLength(Processor):
    """Minimum length: forbids EOS until there are `tokens` new tokens. `with_prompt` counts the prompt's too."""

    def __init__(self, *, tokens: Index = 1, with_prompt: bool = False) -> None:
        self.tokens, self.with_prompt = tokens, with_prompt

    def __call__(self, logits: Tensor, session: Session) -> Tensor:
        if (lacking := self.tokens - session.generated.shape[1]) > 0:
            prompt_lengths = (session.prompts >= 0).sum(1)
            short = prompt_lengths < lacking if self.with_prompt else torch.ones_like(prompt_lengths, dtype=torch.bool)
            for token in session.eos:
                logits[:, token].masked_fill_(short, -torch.inf)
        return logits


class ForcedTokens(Processor):
    """Forced BOS and EOS: the new tokens start with `first`, and the one at `max_new_tokens` is `last`."""

    def __init__(self, *, first: tuple[Index, ...] = (), last: Index | None = None) -> None:
        self.first, self.last = first, last

    def __call__(self, logits: Tensor, session: Session) -> Tensor:
        step = session.generated.shape[1]
        token = self.first[step] if step < len(self.first) else None
        if self.last is not None and step + 1 == session.max_new_tokens:
            token = self.last
        if token is not None:
            if token >= logits.shape[1]:
                raise ConfigError(f"The forced token {token} is out of range for vocab_size={logits.shape[1]}.")
            logits.fill_(-torch.inf)[:, token] = 0
        return logits


class UnsupportedSettings(Processor):
    """Holds a checkpoint's generation settings that plugformer lacks, and refuses the decoders that would use them.

    An importer sets it. Each option maps the other library's keys to their values: those that only the `greedy`, the
    `sample` or the `beam` strategy would use, and those that `every` decoder would. It changes no logit.
    """

    def __init__(
        self,
        *,
        greedy: dict[str, Any] | None = None,
        sample: dict[str, Any] | None = None,
        beam: dict[str, Any] | None = None,
        every: dict[str, Any] | None = None,
    ) -> None:
        self.greedy, self.sample, self.beam, self.every = greedy, sample, beam, every

    def __call__(self, logits: Tensor, session: Session) -> Tensor:
        return logits

    def used_by(self, strategy: str | None) -> dict[str, Any]:
        return {**(self.every or {}), **(vars(self).get(strategy or "") or {})}

    def check_decoding(self, decoding: Decoding) -> None:
        if used := self.used_by(decoding.strategy):
            shown = ", ".join(brief(f"{key}={value}", 60) for key, value in used.items())
            others = [f"decoding={name}" for name in STRATEGIES if not self.used_by(name)]
            raise ConfigError(
                f"This model's generation settings hold {shown}, which plugformer cannot apply. To generate without "
                "that, add the override processors.unsupported_settings=false."
                + (f" Or choose {' or '.join(others)}, which would not use it." if others else "")
            )


def _history(session: Session) -> Tensor:
    return torch.cat([session.prompts, session.generated], 1)


def _token_mask(tokens: Tensor, logits: Tensor) -> Tensor:
    """[rows, vocabulary], true at each row's `tokens`; -1 stands for none."""
    mask = logits.new_zeros(len(logits), logits.shape[1] + 1, dtype=torch.bool)
    return mask.scatter_(1, tokens + 1, True)[:, 1:]
