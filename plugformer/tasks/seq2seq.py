"""Sequence-to-sequence tasks, such as translation and summarisation, scored by BLEU and ROUGE."""

import copy
import re
import unicodedata
from statistics import fmean
from types import SimpleNamespace
from typing import Any, Literal

import torch.nn.functional as F
from torch import Tensor

from plugformer.identity.hashing import digest, tokens_digest
from plugformer.registry.contracts.data import Data
from plugformer.registry.contracts.parts import IGNORED
from plugformer.registry.contracts.tokenizer import Tokenizer
from plugformer.registry.contracts.training import Batch, Forward, Loss, MetricIdentity, Task
from plugformer.registry.extras import require
from plugformer.registry.limits import LONGEST_DEFAULT_LENGTH
from plugformer.registry.options import Rate
from plugformer.tasks.checks import check_encoder_decoder, check_token_model
from plugformer.tasks.examples import RaggedRows, TextExampleTask, texts_of
from plugformer.tasks.loss import for_head, token_loss
from plugformer.utils.scripts import HAN, KANA, UNSPACED, marks

ROUGES = ("rouge1", "rouge2", "rougeL")
SHORTEST_OUTPUT_LIMIT = 64
BLEU_ORDER = 4
BleuTokenizer = Literal["auto", "13a", "intl", "zh", "char", "none"]


class SequenceToSequence(TextExampleTask):
    """Sequence to sequence, as in translation or summarisation: generate each source's target text.

    `prefix` is put before each source, and `smoothing` is label smoothing. Both sides share one tokenizer.

    Validation decodes with the model's own settings. BLEU is sacreBLEU's, whose tokenizer by default suits the
    references' script. ROUGE is rouge-score's F1 without stemming. Both run from 0 to 100, against whole references.

    With `whole_targets`, `train.length` cuts no target in validation, and an output may be twice as long as the longest
    of them. Without it, both end at `train.length`.
    """

    graph_safe = prefetch_safe = True
    metric_names = {"bleu": "higher", "rouge1": "higher", "rouge2": "higher", "rougeL": "higher", "val_loss": "lower"}
    decodes = True
    comparable_options = ("prefix", "smoothing", "bleu_tokenizer")
    start = 0
    bleu_variant = ""

    def __init__(
        self,
        data: Data,
        tokenizer: Tokenizer,
        length: int,
        *,
        prefix: str = "",
        smoothing: Rate = 0.0,
        bleu_tokenizer: BleuTokenizer = "auto",
        whole_targets: bool = True,
    ) -> None:
        examples = self.read(data, "source", "target")
        texts = [(prefix + source, target) for source, target in texts_of(examples, 2)]
        self.fit(tokenizer, length, texts)
        self.eos, self.smoothing = tokenizer.reserve("eos"), smoothing
        self.sources = self.encode_column(examples, texts, 0, "sources")
        targets = self.encode(examples, [[target] for _, target in texts], "targets", whole_targets)
        self.targets, self.whole_targets = RaggedRows([target.ids for target in targets]), whole_targets
        self.refuse_unreadable([target.ids for target in targets[self.training_size :]])
        self.references = [target for _, target in texts[self.training_size :]]
        self.bleu_tokenizer = bleu_tokenizer_for(self.references) if bleu_tokenizer == "auto" else bleu_tokenizer
        self.notes.append(f"BLEU uses sacreBLEU's tokenizer {self.bleu_tokenizer} (task.bleu_tokenizer).")
        # A sort key for batching: by the target's length first, since padding costs more there, then by the source's.
        self.lengths = self.targets.lengths * (length + 1) + self.sources.lengths

    def model_settings(self) -> dict[str, Any]:
        if self.tokenizer.restored:
            return super().model_settings()
        return super().model_settings() | {"start_token": self.eos, "eos": self.eos}

    def model_defaults(self) -> dict[str, Any]:
        return {"architecture": "encoder_decoder"}

    def check(self, model: Any) -> None:
        check_encoder_decoder(model, "seq2seq")
        longest = min(self.length, max(int(side.lengths.max()) for side in (self.sources, self.targets)))
        check_token_model(model, longest, f"train.length={self.length}")
        for module in ("sacrebleu", "rouge_score"):
            require(module, "metrics", "task=seq2seq")

    def suited_to(self, model: Any) -> Task:
        suited = copy.copy(self)
        suited.start, suited.notes = model.start_token, list(self.notes)
        if (order := bleu_order(self.references, self.bleu_tokenizer)) < BLEU_ORDER:
            suited.notes.append(f"No reference has over {order} token(s), so BLEU counts n-grams of up to {order}.")
            suited.bleu_variant = f", order {order}"
        limit = model.stacks[-1].limit or max(self.length, LONGEST_DEFAULT_LENGTH)
        if long := int((self.targets.lengths > limit).sum()):
            suited.targets = copy.copy(self.targets)
            suited.targets.lengths = self.targets.lengths.clamp(max=limit)
            suited.notes.append(
                f"Warning: {long:,} validation target(s) are beyond the {limit:,} tokens that the decoder reads. "
                "val_loss leaves out their ends, and BLEU and ROUGE count those as missed."
            )
        return suited

    def collate(self, indices: Tensor) -> Batch:
        source, source_mask = self.sources.padded(indices)
        targets, mask = self.targets.padded(indices, IGNORED)
        inputs = F.pad(targets[:, :-1].clamp(min=0), (1, 0), value=self.start)  # teacher forcing
        return {"source": source, "source_mask": source_mask, "inputs": inputs, "mask": mask, "targets": targets}

    def loss(self, model: Forward, batch: Batch) -> Loss:
        source = {name: batch[name] for name in ("source", "source_mask")}
        head = for_head(model, batch["targets"], self.smoothing, score="loss")
        out = model(batch["inputs"], batch["mask"], **source, **head)
        return token_loss(out, batch, smoothing=self.smoothing)

    def metrics(self, model: Any, val_loss: float) -> dict[str, float]:
        longest = int(self.targets.lengths[self.training_size :].max())
        room = max(SHORTEST_OUTPUT_LIMIT, 2 * longest) if self.whole_targets else self.length
        max_new_tokens = model.max_new_tokens or min(room, model.stacks[-1].limit or room)

        def generate(indices: Tensor) -> list[str]:
            sources = [row[real].tolist() for row, real in zip(*self.sources.padded(indices), strict=True)]
            results = model.generate(sources, max_new_tokens, seed=0)
            return [self.tokenizer.text(result.tokens).strip() for result in results]

        hypotheses = [text for _, text in sorted(self.map_validation(generate).items())]
        return bleu_and_rouge(hypotheses, self.references, self.bleu_tokenizer)

    def metric_identity(self, metric: str) -> MetricIdentity:
        if metric != "val_loss":
            unit = self.bleu_tokenizer + self.bleu_variant if metric == "bleu" else ""
            return MetricIdentity(metric, self.held_out_hash, unit)
        kept = self.targets.lengths[self.training_size :].tolist()  # truncation changes which tokens are scored
        return MetricIdentity(metric, digest(self.held_out_hash, kept), tokens_digest(self.tokenizer))


def bleu_tokenizer_for(references: list[str]) -> BleuTokenizer:
    """sacreBLEU's default, unless a good share of the letters are of a script without spaces between words."""
    letters = "".join(filter(str.isalpha, "".join(references)))
    unspaced, han, kana = (len(re.findall(f"[{script}]", letters)) for script in (UNSPACED, HAN, KANA))
    if unspaced * 5 <= len(letters):
        return "13a"
    return "zh" if han * 2 > unspaced and kana * 20 < han else "char"


def bleu_order(references: list[str], tokenizer: BleuTokenizer) -> int:
    """The longest n-grams that count. Beyond the longest reference none can match, so exact outputs would score 0."""
    split = require("sacrebleu", "metrics", "task=seq2seq").BLEU(tokenize=tokenizer).tokenizer
    return min(BLEU_ORDER, max([1, *(len(split(text).split()) for text in references)]))


def bleu_and_rouge(hypotheses: list[str], references: list[str], tokenizer: BleuTokenizer = "auto") -> dict[str, float]:
    tokenizer = bleu_tokenizer_for(references) if tokenizer == "auto" else tokenizer
    sacrebleu = require("sacrebleu", "metrics", "task=seq2seq")
    metric = sacrebleu.BLEU(force=True, tokenize=tokenizer, max_ngram_order=bleu_order(references, tokenizer))
    bleu = metric.corpus_score(hypotheses, [references]).score
    rouge = require("rouge_score.rouge_scorer", "metrics", "task=seq2seq")
    scorer = rouge.RougeScorer(ROUGES, tokenizer=SimpleNamespace(tokenize=rouge_words))
    scores = [scorer.score(reference, hypothesis) for reference, hypothesis in zip(references, hypotheses, strict=True)]
    return {"bleu": bleu, **{name: 100 * fmean(score[name].fmeasure for score in scores) for name in ROUGES}}


def rouge_words(text: str) -> list[str]:
    """The words that ROUGE compares. In a script without spaces, each character is one.

    On ASCII this matches rouge-score's own tokenizer, which would drop all non-ASCII letters.
    """
    letter, mark = rf"[^\W_{UNSPACED}]", f"[{marks()}]"
    return re.findall(rf"{letter}(?:{letter}|{mark})*|[^\W_]{mark}*", unicodedata.normalize("NFC", text.lower()))
