"""Modelling running text: the next token, or masked ones."""

import copy
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from plugformer.components.seeds import derive
from plugformer.data.corpus import tokenise
from plugformer.registry.contracts.data import Data, TextData
from plugformer.registry.contracts.parts import IGNORED
from plugformer.registry.contracts.tokenizer import Tokenizer
from plugformer.registry.contracts.training import Batch, Forward, Loss, Task
from plugformer.registry.errors import ConfigError, InputError
from plugformer.registry.options import Share
from plugformer.tasks.tokens import check_decoder, check_fits, check_one_stack, for_head, token_loss


class TextTask(Task):
    """Training draws windows at random offsets, and validation reads consecutive ones.

    Documents are packed end to end, with the end-of-text token between them. With `isolate`, each sees only itself.
    """

    default_data = "pydoc"
    decodes = False
    tokenizer: Tokenizer

    def __init__(self, data: Data, tokenizer: Tokenizer, length: int, *, isolate: bool = True) -> None:
        if not isinstance(data, TextData):
            raise ConfigError("This task reads running text. Use data=text data.path=FILE, or data=jsonl or csv.")
        self.corpus, self.tokenizer, self.length, self.isolate = tokenise(data, tokenizer), tokenizer, length, isolate
        self.notes: list[str] = list(self.corpus.notes)
        if len(self.corpus.held_out) < 2:
            raise InputError(f"The data gives {len(self.corpus.held_out)} validation tokens. Use more text.")
        if not isolate and self.corpus.boundary is None:
            raise ConfigError("task.isolate=false would do nothing: the data is one stream. Set data.documents.")

    def model_settings(self) -> dict[str, Any]:
        return {"vocab_size": self.tokenizer.total_size}

    def at_length(self, length: int) -> Task:
        if length >= (size := len(self.corpus.held_out)):
            raise ConfigError(f"The validation split has {size} tokens, too few for a length of {length}.")
        other = copy.copy(self)
        other.length = length
        return other

    def loss(self, model: Forward, batch: Batch) -> Loss:
        packing = {"documents": batch["documents"]} if "documents" in batch else {}
        out = model(batch["inputs"], **packing, **for_head(model, batch["targets"]))
        return token_loss(out, batch, accuracy="accuracy" in self.metric_names)

    def _random_windows(self, generator: torch.Generator, size: int, width: int) -> Tensor:
        stream = self.corpus.training
        if len(stream) < width:
            raise InputError(
                f"The data gives {len(stream)} training tokens, and train.length={self.length} needs at least "
                f"{width}. Use more text or a smaller train.length."
            )
        return stream.windows(torch.randint(len(stream) - width + 1, (size, 1), generator=generator), width)

    def _consecutive_windows(self, size: int, width: int, overlap: int) -> Iterator[Tensor]:
        stream, stride = self.corpus.held_out, width - overlap
        whole = (len(stream) - overlap) // stride
        for first in range(0, whole, size):
            yield stream.windows(torch.arange(first, min(first + size, whole)) * stride, width)
        if (rest := len(stream) - whole * stride) > overlap:
            yield stream.windows(torch.tensor(whole * stride), rest)

    def _documents(self, inputs: Tensor) -> Batch:
        boundary = self.corpus.boundary
        return {"documents": (inputs == boundary).cumsum(1)} if self.isolate and boundary is not None else {}


class LanguageModelling(TextTask):
    """Predict each next token of running text. Validation scores every token but the first once."""

    metric_names = {"val_loss": "lower", "bits_per_byte": "lower", "perplexity": "lower"}

    def model_settings(self) -> dict[str, Any]:
        boundary = None if self.tokenizer.restored else self.corpus.boundary
        return super().model_settings() | ({} if boundary is None else {"start_token": boundary, "eos": boundary})

    def model_defaults(self) -> dict[str, Any]:
        return {"head": "lm"}

    def check(self, model: Any) -> None:
        check_decoder(model, "lm")
        check_fits(model, self.length, f"train.length={self.length}")

    def batch(self, seed: int, step: int, size: int) -> Batch:
        generator = torch.Generator().manual_seed(derive(seed, "data", step))
        return self._shifted(self._random_windows(generator, size, self.length + 1))

    def validation(self, size: int) -> Iterator[Batch]:
        return map(self._shifted, self._consecutive_windows(size, self.length + 1, 1))

    def metrics(self, model: Any, val_loss: float) -> dict[str, float]:
        stream = self.corpus.held_out
        scored_bytes = self.corpus.held_out_bytes - len(self.tokenizer.text(stream.ids[:1].tolist()).encode())
        bits = val_loss * (len(stream) - 1) / math.log(2)
        return {"bits_per_byte": bits / max(1, scored_bytes), "perplexity": math.exp(min(val_loss, 700))}

    def _shifted(self, windows: Tensor) -> Batch:
        inputs = windows[:, :-1].contiguous()
        return {"inputs": inputs, "targets": windows[:, 1:].contiguous(), **self._documents(inputs)}


class MaskedModelling(TextTask):
    """Predict a hidden share `rate` of the tokens from those on both sides (Devlin et al. 2019).

    In training, 80% of them become the mask token, 10% a random token, and 10% stay. Validation masks all of a
    fixed choice, so copying earns nothing there, and the loss can be read against the unigram entropy.
    """

    metric_names = {"val_loss": "lower", "accuracy": "higher"}

    def __init__(self, data: Data, tokenizer: Tokenizer, length: int, *, rate: Share = 0.15, **text: Any) -> None:
        super().__init__(data, tokenizer, length, **text)
        self.rate, self.mask = rate, tokenizer.reserve("mask")
        self.special = torch.tensor(sorted(tokenizer.special_ids))
        sample = tokenizer.prepare(tokenizer.text(self.corpus.held_out.ids[1:2].tolist()))
        text_at = [index for index, part in enumerate(sample.parts) if part is not None] or [1, len(sample.ids) - 2]
        own = tokenizer.special("start") is not None  # a frame such as BERT's; an EOS alone only parts documents
        self.frame = [sample.ids[: text_at[0]], sample.ids[text_at[-1] + 1 :]] if own else [[], []]
        self.notes.append(f"The validation tokens' unigram entropy is {_entropy(self.corpus.held_out.ids):.4f} nats.")

    @property
    def width(self) -> int:
        return self.length - sum(map(len, self.frame))

    def model_defaults(self) -> dict[str, Any]:
        return {"architecture": "encoder_only", "head": "lm"}

    def check(self, model: Any) -> None:
        check_one_stack(model, "mlm")
        if model.causal:
            raise ConfigError(
                f"architecture={model.spec.architecture.name} cannot see the tokens after a mask, which task=mlm is "
                "about. Use architecture=encoder_only."
            )
        if self.width < 1:
            raise ConfigError(f"train.length={self.length} leaves no room beside the special tokens. Raise it.")
        check_fits(model, self.length, f"train.length={self.length}")

    def batch(self, seed: int, step: int, size: int) -> Batch:
        generator = torch.Generator().manual_seed(derive(seed, "data", step))
        return self._hidden(self._random_windows(generator, size, self.width), generator, masked=0.8)

    def validation(self, size: int) -> Iterator[Batch]:
        generator = torch.Generator().manual_seed(derive("validation"))
        return (self._hidden(rows, generator, masked=1.0) for rows in self._consecutive_windows(size, self.width, 0))

    def _hidden(self, windows: Tensor, generator: torch.Generator, masked: float) -> Batch:
        before, after = (torch.tensor(ids, dtype=torch.long).expand(len(windows), -1) for ids in self.frame)
        rows = torch.cat([before, windows, after], 1)
        draws = torch.rand(*rows.shape, 3, generator=generator, dtype=torch.float64)
        selection, replacement, random_token = draws.unbind(-1)
        selection = selection.masked_fill(torch.isin(rows, self.special), 2.0)
        lowest = (selection == selection.amin(1, keepdim=True)) & (selection < 1)  # so that each row has a target
        chosen = (selection < self.rate) | lowest
        random_ids = (random_token * self.tokenizer.vocab_size).long()
        unmasked = torch.where(replacement < (1 + masked) / 2, random_ids, rows)
        shown = torch.where(replacement < masked, self.mask, unmasked)
        documents = self._documents(torch.cat([before * 0 - 1, windows, after * 0 - 1], 1))
        return {"inputs": torch.where(chosen, shown, rows), "targets": rows.masked_fill(~chosen, IGNORED), **documents}


def _entropy(ids: Any) -> float:
    size = int(ids.max()) + 1
    counts = sum(np.bincount(ids[first : first + 2**20], minlength=size) for first in range(0, len(ids), 2**20))
    return float(torch.special.entr(torch.as_tensor(counts) / len(ids)).sum())
