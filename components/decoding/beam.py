"""Beam search."""

from typing import Literal

import torch
from torch import Tensor

from plugformer.registry.contracts.decoding import Decoding, Generation, Session
from plugformer.registry.errors import ConfigError
from plugformer.registry.limits import LARGEST_LENGTH_PENALTY, MOST_BEAMS, refuse_above
from plugformer.registry.options import Count

BLOCK = 128
"""The tokens in each block of `blockwise_topk`."""


class Beam(Decoding):
    """Beam search: keeps the `beams` likeliest prefixes, and returns the sequence with the best score.

    score = log-probability / (new tokens)^length_penalty

    A sequence ends only if it ranks among a step's `beams` best. Once a row has `beams` ended sequences it stops
    at once (`early_stopping=true`), when its best prefix as it stands would not beat the worst of them (`false`),
    or when that prefix could not at any length (`never`). These are the rules of the transformers library.
    """

    log_probabilities = True
    strategy = "beam"

    def __init__(
        self, *, beams: Count = 4, length_penalty: float = 1.0, early_stopping: bool | Literal["never"] = False
    ) -> None:
        refuse_above(MOST_BEAMS, beams, f"decoding.beams={beams}")
        refuse_above(LARGEST_LENGTH_PENALTY, abs(length_penalty), f"decoding.length_penalty={length_penalty}")
        self.beams, self.length_penalty, self.early_stopping = beams, length_penalty, early_stopping

    def decode(self, session: Session) -> list[Generation]:
        rows, vocabulary = session.logits.shape
        device = session.logits.device
        endings = len(session.eos) or int(session.stop_strings is not None)
        candidates = (1 + endings) * self.beams  # so that `beams` go on even if every EOS ranks first
        per_beam = min(candidates, vocabulary)
        ended: list[list[Generation]] = [[] for _ in range(rows)]
        active = list(range(rows))
        totals = session.logits.new_zeros(rows, 1)  # each row starts as a single beam
        for length in range(1, session.max_new_tokens + 1):
            width = totals.shape[1]
            scores, top_tokens = blockwise_topk(session.logits, per_beam)
            scores = (totals[..., None] + scores.view(len(active), width, per_beam)).flatten(1)
            totals, chosen = scores.topk(min(candidates, scores.shape[1]))
            parents = chosen // per_beam + width * torch.arange(len(active), device=device)[:, None]
            tokens = top_tokens.view(len(active), -1).gather(1, chosen)
            ends = session.finishes(tokens, parents) | (length == session.max_new_tokens)
            for row_index, rank in (ends & totals.isfinite())[:, : self.beams].nonzero().tolist():
                sequence = [*session.generated[parents[row_index, rank]].tolist(), int(tokens[row_index, rank])]
                score = self._score(float(totals[row_index, rank]), length)
                ended[active[row_index]].append(Generation(sequence, score))
            totals, ranks = totals.masked_fill(ends, -torch.inf).topk(min(self.beams, totals.shape[1]))
            best = totals[:, 0].tolist()
            continuing = [i for i, row in enumerate(active) if self._continues(ended[row], best[i], length, session)]
            if not continuing:
                break
            active = [active[i] for i in continuing]
            totals = totals[continuing]
            session.reorder(parents.gather(1, ranks)[continuing].flatten())
            session.extend(tokens.gather(1, ranks)[continuing].flatten())
        if not all(ended):
            raise ConfigError("Beam search found no possible sequence: the processors forbid every token.")
        return [max(sequences, key=lambda sequence: sequence.score) for sequences in ended]

    def _score(self, total: float, length: int) -> float:
        return float(total / length**self.length_penalty)

    def _continues(self, ended: list[Generation], best: float, length: int, session: Session) -> bool:
        if best == -torch.inf:
            return False
        if len(ended) < self.beams:
            return True
        if self.early_stopping is True:
            return False
        if self.early_stopping == "never" and self.length_penalty > 0:
            length = session.max_new_tokens
        return self._score(best, length) > sorted(sequence.score for sequence in ended)[-self.beams]


def blockwise_topk(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """A faster `logits.topk(count)` for a large vocabulary.

    It searches only the `count` blocks of tokens with the highest maxima, and the tokens after the last whole block.
    """
    blocks = logits.shape[1] // BLOCK
    vocabulary = logits.shape[1]
    if blocks < 4 * count:
        return logits.topk(count)
    leading = logits.unfold(1, BLOCK, BLOCK).amax(-1).topk(count).indices
    inside = (leading[..., None] * BLOCK + torch.arange(BLOCK, device=logits.device)).flatten(1)
    past = torch.arange(blocks * BLOCK, vocabulary, device=logits.device).expand(len(logits), -1)
    tokens = torch.cat([inside, past], 1)
    scores, ranks = logits.gather(1, tokens).topk(count)
    return scores, tokens.gather(1, ranks)
