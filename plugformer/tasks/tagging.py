"""Token classification, such as named entity recognition (NER) and part-of-speech tagging."""

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate
from typing import Any, NamedTuple

from torch import Tensor

from plugformer.composition.spec import Tree
from plugformer.identity.hashing import digest
from plugformer.registry.contracts.data import Data, Example
from plugformer.registry.contracts.parts import IGNORED
from plugformer.registry.contracts.tokenizer import Tokenizer
from plugformer.registry.contracts.training import Batch, Forward, Loss, MetricIdentity
from plugformer.registry.errors import InputError
from plugformer.registry.extras import require
from plugformer.tasks.examples import RaggedRows, TextExampleTask
from plugformer.tasks.labels import Labels, label_text
from plugformer.tasks.loss import for_head, token_loss

ENTITY_TAG = re.compile(r"O|[BIES](-.+)?")


class Row(NamedTuple):
    """A sentence, or as much of one as the model reads at once."""

    sentence: int
    """Its number among the validation sentences; negative in training."""
    words: list[int]
    """The indices, in the sentence, of the words that start in this row."""
    ids: list[int]
    targets: list[int]


class Tagging(TextExampleTask):
    """Token classification, such as named entity recognition: predict a tag for each word, at its first token.

    BIO tags such as B-person are also scored as entities, by seqeval's F1. A sentence longer than `train.length` is
    read in several rows, so no word is lost.
    """

    file_data = "conll"
    graph_safe = prefetch_safe = True

    def __init__(self, data: Data, tokenizer: Tokenizer, length: int, base: Tree | None) -> None:
        examples = self.read(data, "words", "tags")
        sentences = [_words_and_tags(example) for example in examples]
        found = [[(tag, example.where) for tag in tags] for example, (_, tags) in zip(examples, sentences, strict=True)]
        flat = [pair for pairs in found for pair in pairs]
        self.entities = _are_entities(flat)
        self.metric_names = {"accuracy": "higher", "val_loss": "lower"}
        if self.entities:
            self.metric_names = {"f1": "higher", "precision": "higher", "recall": "higher", **self.metric_names}
        self.labels = Labels.of(flat, sum(map(len, found[: self.training_size])), base)
        self.notes += self.labels.notes
        self.fit(tokenizer, length, [[" ".join(words)] for words, _ in sentences])
        self.truth = [tags for _, tags in sentences[self.training_size :]]
        rows = [
            row
            for number, (example, (words, tags)) in enumerate(zip(examples, sentences, strict=True))
            for row in self._rows(number - self.training_size, example, words, tags)
        ]
        self.training_size = sum(row.sentence < 0 for row in rows)  # from here on it counts rows
        self.origins = [(row.sentence, row.words) for row in rows]
        self.inputs, self.targets = RaggedRows([row.ids for row in rows]), RaggedRows([row.targets for row in rows])
        self.lengths = self.inputs.lengths
        self.measure((len(row.ids), examples[row.sentence - rows[0].sentence].where) for row in rows)
        self.note_unknown([row.ids for row in rows], "sentences")
        if split := sum(parts > 1 for parts in Counter(row.sentence for row in rows).values()):
            self.notes.append(f"{split:,} sentence(s) are beyond train.length={length}, and are read in parts.")
        if lost := len(flat) - sum(len(row.words) for row in rows):
            self.notes.append(f"{lost:,} word(s) give no token of their own. They are not trained on, and count as O.")

    def model_settings(self) -> dict[str, Any]:
        return super().model_settings() | {"head": {"labels": self.labels.names}}

    def model_defaults(self) -> dict[str, Any]:
        return {"architecture": "encoder_only", "head": "tagger"}

    def check(self, model: Any) -> None:
        self.check_input(model, "tag")
        self.labels.check(model, pools=False, usual="tagger")
        if self.entities:
            require("seqeval", "metrics", "task=tag")

    def metric_identity(self, metric: str) -> MetricIdentity:
        """Entities are scored over all words, and the loss and the accuracy over those that have a token."""
        if metric not in ("val_loss", "accuracy"):
            return MetricIdentity(metric, self.held_out_hash)
        words = [(sentence, word) for sentence, held in self.origins[self.training_size :] for word in held]
        return MetricIdentity(metric, digest(self.held_out_hash, words))

    def collate(self, indices: Tensor) -> Batch:
        inputs, mask = self.inputs.padded(indices)
        return {"inputs": inputs, "mask": mask, "targets": self.targets.padded(indices, IGNORED)[0]}

    def loss(self, model: Forward, batch: Batch) -> Loss:
        out = self.forward(model, batch, **for_head(model, batch["targets"]))
        return token_loss(out, batch, accuracy=True)

    def metrics(self, model: Any, val_loss: float) -> dict[str, float]:
        if not self.entities:
            return {}
        spelling = dict(enumerate(self.labels.names)) | {index: name for name, index in self.labels.ids.items()}

        def predict(indices: Tensor) -> list[list[int]]:
            batch = self.collate_on(model.device, indices)
            best, scored = self.forward(model, batch).logits.argmax(-1).cpu(), batch["targets"].cpu() != IGNORED
            return [ids[first_tokens].tolist() for ids, first_tokens in zip(best, scored, strict=True)]

        predicted = [["O"] * len(tags) for tags in self.truth]
        for index, tags in self.map_validation(predict).items():
            sentence, words = self.origins[index]
            for word, tag in zip(words, tags, strict=True):
                predicted[sentence][word] = spelling[tag]
        score = require("seqeval.metrics.sequence_labeling", "metrics", "task=tag").precision_recall_fscore_support
        precision, recall, f1, _ = score(self.truth, predicted, average="micro", zero_division=0)
        return {"f1": float(f1), "precision": float(precision), "recall": float(recall)}

    def _rows(self, sentence: int, example: Example, words: list[str], tags: list[str]) -> Iterator[Row]:
        """A long sentence is cut where a word starts, and each part gets the special tokens, such as [CLS]."""
        text = " ".join(words)
        encoding = self.prepare(example, text, offsets=True)
        starts = list(accumulate((len(word) + 1 for word in words[:-1]), initial=0))
        first_tokens: dict[int, int] = {}  # each word's first token
        for token, (part, (start, end)) in enumerate(zip(encoding.parts, encoding.offsets, strict=True)):
            if part is not None and (shown := text[start:end].lstrip()):
                first_tokens.setdefault(bisect_right(starts, end - len(shown)) - 1, token)
        word_at = {token: word for word, token in first_tokens.items()}
        body = [token for token, part in enumerate(encoding.parts) if part is not None]
        special = [token for token, part in enumerate(encoding.parts) if part is None]
        room = len(encoding.cut(self.length).ids) - len(special)
        while body:
            cut = len(body)
            if cut > room:
                cut = next((n for n in range(room, 0, -1) if body[n] in word_at), room)
            tokens, body = sorted(special + body[:cut]), body[cut:]
            targets = [self.labels.ids[tags[word_at[token]]] if token in word_at else IGNORED for token in tokens]
            held = [word_at[token] for token in tokens if token in word_at]
            yield Row(sentence, held, [encoding.ids[token] for token in tokens], targets)


def _words_and_tags(example: Example) -> tuple[list[str], list[str]]:
    words, tags = (value if isinstance(value, list) else str(value).split() for value in example.values)
    if len(words) != len(tags):
        raise InputError(f"{example.where}: there are {len(words)} words and {len(tags)} tags.")
    return [str(word) for word in words], [label_text(tag, example.where) for tag in tags]


def _are_entities(found: list[tuple[str, str]]) -> bool:
    """Whether all tags are BIO or BIOES tags. If most are but not all, the rest are taken for mistakes."""
    odd = [(tag, where) for tag, where in found if not ENTITY_TAG.fullmatch(tag)]
    if odd and len(odd) * 2 < len(found):
        raise InputError(
            f"{odd[0][1]}: the sentence that starts here has the tag {odd[0][0]!r}, and the other tags mark entities "
            "as O, B-type, I-type, E-type or S-type. Mend it, or remove the line if it is a title."
        )
    return not odd
