"""Sequence reversal: a synthetic task for encoder-decoders."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from plugformer.components.seeds import derive
from plugformer.registry.contracts.parts import IGNORED
from plugformer.registry.contracts.training import Batch, Forward, Loss, Task
from plugformer.registry.errors import ConfigError
from plugformer.registry.limits import MOST_DRAWN_TOKENS, refuse_above
from plugformer.registry.options import Count
from plugformer.tasks.checks import check_encoder_decoder, check_token_model
from plugformer.tasks.loss import for_head, token_loss
from plugformer.utils.batches import map_batches

START, EOS, FIRST_SYMBOL = 0, 1, 2


class Reversal(Task):
    """Sequence reversal, for encoder-decoders: write a random sequence of `symbols` backwards.

    Lengths run from `shortest` to `longest`. `exact_match` is the share of `examples` fixed validation sources that
    are decoded, with the KV cache, without a mistake. Training draws new sequences at each step, so with the defaults
    there is almost no contamination of the validation set.
    """

    graph_safe = prefetch_safe = True
    metric_names = {"exact_match": "higher", "val_loss": "lower"}

    def __init__(
        self, *, symbols: Count = 20, shortest: Count = 5, longest: Count = 12, examples: Count = 1000
    ) -> None:
        if shortest > longest:
            raise ConfigError(f"task.shortest={shortest} is above task.longest={longest}. Lower it.")
        refuse_above(MOST_DRAWN_TOKENS, examples * longest, f"task.examples={examples} x {longest:,} tokens")
        self.symbols, self.shortest, self.longest = symbols, shortest, longest
        self.held_out = self._draw(derive("validation"), examples)

    def model_settings(self) -> dict[str, Any]:
        return {"vocab_size": FIRST_SYMBOL + self.symbols, "start_token": START, "eos": EOS}

    def model_defaults(self) -> dict[str, Any]:
        return {"architecture": "encoder_decoder"}

    def at_length(self, length: int) -> Task:
        return Reversal(symbols=self.symbols, shortest=length, longest=length, examples=len(self.held_out))

    def check(self, model: Any) -> None:
        check_encoder_decoder(model, "reverse")
        check_token_model(model, self.longest + 1, f"task.longest={self.longest}")

    def batch(self, seed: int, step: int, size: int) -> Batch:
        return _pairs(self._draw(derive(seed, "data", step), size))

    def validation(self, size: int) -> Iterator[Batch]:
        return map(_pairs, self.held_out.split(size))

    def loss(self, model: Forward, batch: Batch) -> Loss:
        # Targets are padded on the right, where causality already hides the padding.
        source = {name: batch[name] for name in ("source", "source_mask")}
        return token_loss(model(batch["inputs"], **source, **for_head(model, batch["targets"], score="loss")), batch)

    def metrics(self, model: Any, val_loss: float) -> dict[str, float]:
        def count_right(rows: list[list[int]]) -> int:
            sources = [[token for token in row if token != START] for row in rows]
            results = model.generate(sources, self.longest + 1, seed=0)
            return sum(r.tokens == [*source[::-1], EOS] for r, source in zip(results, sources, strict=True))

        right = map_batches(count_right, (rows.tolist() for rows in self.held_out.split(256)))
        return {"exact_match": sum(right) / len(self.held_out)}

    def _draw(self, seed: int, size: int) -> Tensor:
        """Sources, padded on the right with START."""
        generator = torch.Generator().manual_seed(seed)
        lengths = torch.randint(self.shortest, self.longest + 1, (size, 1), generator=generator)
        symbols = FIRST_SYMBOL + torch.randint(self.symbols, (size, self.longest), generator=generator)
        return symbols.masked_fill(torch.arange(self.longest) >= lengths, START)


def _pairs(source: Tensor) -> Batch:
    """The batch whose targets are each source backwards, then EOS."""
    mask = source != START
    back = mask.sum(1, keepdim=True) - 1 - torch.arange(source.shape[1] + 1)  # each target's index in the source
    targets = torch.where(back >= 0, source.gather(1, back.clamp(min=0)), torch.where(back == -1, EOS, IGNORED))
    inputs = F.pad(targets[:, :-1].clamp(min=0), (1, 0), value=START)
    return {"source": source, "source_mask": mask, "inputs": inputs, "targets": targets}
