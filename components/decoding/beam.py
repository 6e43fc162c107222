"""Beam search."""

from typing import Literal

import torch

from plugformer.registry.contracts.decoding import Decoding, Generation, Session
from plugformer.registry.errors import ConfigError
from plugformer.registry.options import Count


class Beam(Decoding):
    """Keeps the `beams` likeliest prefixes, and returns the best log-probability / new tokens^length_penalty.

    A sequence ends only if it ranks among a step's `beams` best. Once a row has `beams` ended sequences it stops
    at once (`early_stopping=true`), when its best prefix as it stands would not beat the worst of them (`false`),
    or when that prefix could not at any length (`never`). These are the rules of the transformers library.
    """

    log_probabilities = True

    def __init__(
        self, *, beams: Count = 4, length_penalty: float = 1.0, early_stopping: bool | Literal["never"] = False
    ) -> None:
        self.beams, self.length_penalty, self.early_stopping = beams, length_penalty, early_stopping

    def decode(self, session: Session) -> list[Generation]:
        rows, vocabulary = session.logits.shape
        device = session.logits.device
        ended: list[list[Generation]] = [[] for _ in range(rows)]
        active = list(range(rows))
        totals = session.logits.new_zeros(rows, 1)  # each row starts as a single beam
        for length in range(1, session.max_new_tokens + 1):
            width = totals.shape[1]
            scores = (totals[..., None] + session.logits.view(len(active), width, vocabulary)).flatten(1)
            # Enough candidates that `beams` go on even if every beam's every EOS ranks first.
            totals, chosen = scores.topk(min((1 + len(session.eos)) * self.beams, scores.shape[1]))
            parents = chosen // vocabulary + width * torch.arange(len(active), device=device)[:, None]
            tokens = chosen % vocabulary
            ends = session.ends(tokens) | (length == session.max_new_tokens)
            for place, rank in (ends & totals.isfinite())[:, : self.beams].nonzero().tolist():
                sequence = [*session.generated[parents[place, rank]].tolist(), int(tokens[place, rank])]
                ended[active[place]].append(Generation(sequence, self._score(float(totals[place, rank]), length)))
            totals, ranks = totals.masked_fill(ends, -torch.inf).topk(min(self.beams, totals.shape[1]))
            best = totals[:, 0].tolist()
            going = [i for i, row in enumerate(active) if self._goes_on(ended[row], best[i], length, session)]
            if not going:
                break
            active, totals = [active[i] for i in going], totals[going]
            session.reorder(parents.gather(1, ranks)[going].flatten())
            session.extend(tokens.gather(1, ranks)[going].flatten())
        if not all(ended):
            raise ConfigError("Beam search found no possible sequence: the processors forbid every token.")
        return [max(sequences, key=lambda sequence: sequence.score) for sequences in ended]

    def _score(self, total: float, length: int) -> float:
        return float(total / length**self.length_penalty)

    def _goes_on(self, ended: list[Generation], best: float, length: int, session: Session) -> bool:
        if best == -torch.inf:
            return False
        if len(ended) < self.beams:
            return True
        if self.early_stopping is True:
            return False
        if self.early_stopping == "never" and self.length_penalty > 0:
            length = session.max_new_tokens
        return self._score(best, length) > sorted(sequence.score for sequence in ended)[-self.beams]
