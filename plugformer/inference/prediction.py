"""Prediction without generation: classification, fill-mask, named entities and sentence embeddings."""

import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from statistics import fmean
from typing import TypeVar

import torch
import torch.nn.functional as F
from tokenizers import Regex, pre_tokenizers
from torch import Tensor

from plugformer.components.architectures import Model
from plugformer.composition.spec import Tree
from plugformer.data.pixels import read_image
from plugformer.inference.text import tokenizer_of, within_context_length
from plugformer.registry.contracts.tokenizer import Encoding
from plugformer.registry.errors import ConfigError, InputError

MASKS = re.compile(r"\[MASK\]|<mask>", re.IGNORECASE)
SORTED_BATCHES = 128
"""This many batches' texts are sorted by length at a time, so that little is padding."""
WORDS = pre_tokenizers.Split(Regex(r"[@#]?[\w&&\P{Han}]+|\S"), "removed", invert=True)
"""Runs of letters and digits. Each other sign, and each Chinese character, is a word alone."""
TAG = re.compile(r"([BIESLU])(?:[-_](.+))?")

T = TypeVar("T")


@dataclass(frozen=True)
class Item:
    input: str
    """A text, or an image's path."""
    pair: str | None = None


@dataclass(frozen=True)
class Predictor:
    """Gives one result, as JSON data, for each item in order. The head decides what kind."""

    model: Model
    top: int = 5
    batch_size: int = 16
    truncate: bool = False

    def __call__(self, items: Sequence[Item]) -> Iterator[Tree]:
        head, images = self.model.head, self.model.embedding.image_format is not None
        if self.model.reads_source or not (head.pools or (not images and (head.labels or head.predicts_tokens))):
            spec = self.model.spec
            raise ConfigError(
                f"predict has nothing to report for head={spec.head.name} with embedding={spec.embedding.name} "
                f"and architecture={spec.architecture.name}. Call the model from Python."
            )
        if any(item.pair is not None for item in items) and (not head.pools or (images and head.labels)):
            raise InputError(f"A pair would do nothing for head={self.model.spec.head.name} here. Give one input.")
        if head.pools:
            results = self._classes(items) if head.labels else self._similarities(items)
        else:
            results = self._entities(items) if head.labels else self._filled_masks(items)
        for item, result in zip(items, results, strict=True):
            yield {key: value for key, value in asdict(item).items() if value is not None} | result

    def _classes(self, items: Sequence[Item]) -> Iterator[Tree]:
        labels = self.model.head.labels
        for _, logits in self._outputs(items):
            ranked = [{"label": labels[index], "score": score} for index, score in self._top_k(logits)]
            yield {**ranked[0], "labels": ranked}

    def _filled_masks(self, items: Sequence[Item]) -> Iterator[Tree]:
        tokenizer = tokenizer_of(self.model)
        if (mask := tokenizer.special("mask")) is None:
            raise InputError("This model's tokenizer has no mask token, so there is nothing to fill in.")
        respelt = [Item(MASKS.sub(lambda _: tokenizer.mask_text, item.input)) for item in items]
        for item, (encoding, logits) in zip(items, self._outputs(respelt), strict=True):
            if mask not in encoding.ids:
                raise InputError(f"{item.input[:80]!r} has nothing to fill in. Put [MASK] in place of a word.")
            rows = [self._top_k(row) for row, token in zip(logits, encoding.ids, strict=True) if token == mask]
            shown = {index: tokenizer.text([index]) for row in rows for index, _ in row}
            yield {
                "masks": [
                    [{"token": shown[i].strip() or shown[i], "id": i, "score": p} for i, p in row] for row in rows
                ]
            }

    def _entities(self, items: Sequence[Item]) -> Iterator[Tree]:
        for item, (encoding, logits) in zip(items, self._outputs(items, offsets=True), strict=True):
            scores, tags = self.model.head.scores(logits).max(-1)
            names = [self.model.head.labels[tag] for tag in tags.tolist()]
            yield {"entities": [asdict(entity) for entity in entities(item.input, encoding, names, scores.tolist())]}

    def _similarities(self, items: Sequence[Item]) -> Iterator[Tree]:
        """The cosine within each pair. An input alone gets its vector, and its cosine with the first input."""
        texts = [Item(text) for item in items for text in (item.input, item.pair) if text is not None]
        vectors = (vector for _, vector in self._outputs(texts))
        first = None
        for item in items:
            vector = next(vectors)
            if first is None:
                first = vector
            if item.pair is None:
                yield {"similarity": float(F.cosine_similarity(vector, first, 0)), "vector": vector.tolist()}
            else:
                yield {"similarity": float(F.cosine_similarity(vector, next(vectors), 0))}

    def _top_k(self, logits: Tensor) -> list[tuple[int, float]]:
        scores, indices = self.model.head.scores(logits).topk(min(self.top, len(logits)))
        return list(zip(indices.tolist(), scores.tolist(), strict=True))

    def _outputs(self, items: Sequence[Item], offsets: bool = False) -> Iterator[tuple[Encoding, Tensor]]:
        """Each item's encoding (empty for an image) and its logits, without padding."""
        model, tokenizer, image = self.model, tokenizer_of(self.model), self.model.embedding.image_format
        if image is not None:
            for batch in _batched(items, self.batch_size):
                for row in self._logits({"inputs": torch.stack([read_image(item.input, image) for item in batch])}):
                    yield Encoding([], [], [], []), row
            return
        # Logits over a vocabulary are too large to hold while other batches run.
        sorted_batches = 1 if model.head.predicts_tokens else SORTED_BATCHES
        for window in _batched(items, self.batch_size * sorted_batches):
            prepared = [(tokenizer.prepare(item.input, item.pair, offsets=offsets), item.input) for item in window]
            encodings = [within_context_length(model, encoding, text, self.truncate) for encoding, text in prepared]
            lengths = [len(encoding.ids) for encoding in encodings]
            rows: dict[int, Tensor] = {}
            for indices in _batched(sorted(range(len(window)), key=lengths.__getitem__), self.batch_size):
                inputs = {"inputs": _padded([encodings[index].ids for index in indices])}
                inputs["mask"] = _padded([[True] * lengths[index] for index in indices])
                if model.embedding.segment_count > 1:
                    inputs["segments"] = _padded([encodings[index].segments for index in indices])
                rows.update(zip(indices, self._logits(inputs), strict=True))
            for index, encoding in enumerate(encodings):
                yield encoding, rows[index] if model.head.pools else rows[index][: lengths[index]]

    @torch.no_grad()
    def _logits(self, inputs: dict[str, Tensor]) -> Tensor:
        logits: Tensor = self.model(**{name: tensor.to(self.model.device) for name, tensor in inputs.items()}).logits
        return logits.float().cpu()


def _batched(whole: Sequence[T], size: int) -> Iterator[Sequence[T]]:
    return (whole[first : first + size] for first in range(0, len(whole), size))


def _padded(rows: Sequence[Sequence[int]]) -> Tensor:
    longest = max(map(len, rows))
    return torch.tensor([[*row, *[0] * (longest - len(row))] for row in rows])


@dataclass(frozen=True)
class Entity:
    text: str
    label: str
    start: int
    end: int
    score: float
    """The mean probability of its words' tags."""


def entities(text: str, encoding: Encoding, tags: Sequence[str], scores: Sequence[float]) -> list[Entity]:
    """Reads BIO, BIOES and BILOU tags. An I that continues nothing starts an entity; a plain tag is one word."""
    runs: list[tuple[str, list[tuple[int, int, float]]]] = []
    ongoing = None
    for start, end, token in _words(text, encoding):
        match = TAG.fullmatch(tag := tags[token])
        position, label = (match[1], match[2] or "entity") if match else ("S", tag)
        if tag != "O":
            if position in "BSU" or label != ongoing:
                runs.append((label, []))
            runs[-1][1].append((start, end, scores[token]))
        ongoing = label if position in "BI" else None
    spans = [(label, words[0][0], words[-1][1], fmean(word[2] for word in words)) for label, words in runs]
    return [Entity(text[start:end], label, start, end, score) for label, start, end, score in spans]


def _words(text: str, encoding: Encoding) -> Iterator[tuple[int, int, int]]:
    """Each word's characters, and its first token, which is the one that taggers are trained on."""
    tokens = [index for index, part in enumerate(encoding.parts) if part is not None]
    ends = [encoding.offsets[token][1] for token in tokens]
    for _, (start, end) in WORDS.pre_tokenize_str(text):
        first = bisect_right(ends, start)
        if first < len(tokens) and encoding.offsets[tokens[first]][0] < end:
            yield start, end, tokens[first]
