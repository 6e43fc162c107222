"""From a source text to a target text: translation and summaries."""

import copy
import re
from statistics import fmean
from types import SimpleNamespace
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from plugformer.registry.contracts.data import Data
from plugformer.registry.contracts.parts import IGNORED
from plugformer.registry.contracts.tokenizer import Tokenizer
from plugformer.registry.contracts.training import Batch, Forward, Loss, Task
from plugformer.registry.options import Rate
from plugformer.tasks.examples import METRIC_BATCH, Rows, TextExampleTask, texts_of
from plugformer.tasks.tokens import check_fits, check_translator, for_head, token_loss
from plugformer.utils.extras import require

ROUGES = ("rouge1", "rouge2", "rougeL")


class SequenceToSequence(TextExampleTask):
    """Write the target of each source, which `prefix` is put before. Both share one tokenizer.

    Validation decodes with the model's own settings. BLEU is sacreBLEU's default, and ROUGE is rouge-score's F1
    without stemming; both run from 0 to 100, against whole references.
    """

    metric_names = {"bleu": "higher", "rouge1": "higher", "rouge2": "higher", "rougeL": "higher", "val_loss": "lower"}
    decodes = True
    start = 0

    def __init__(
        self, data: Data, tokenizer: Tokenizer, length: int, *, prefix: str = "", smoothing: Rate = 0.0
    ) -> None:
        examples = self.read(data, "source", "target")
        texts = [(prefix + source, target) for source, target in texts_of(examples, 2)]
        self.fit(tokenizer, length, texts)
        self.eos, self.smoothing = tokenizer.reserve("eos"), smoothing
        self.sources, self.targets = (
            Rows([encoding.ids for encoding in self.encode(examples, [[pair[side]] for pair in texts], what)])
            for side, what in enumerate(("sources", "targets"))
        )
        self.references = [target for _, target in texts[self.training_size :]]
        self.lengths = self.targets.lengths * (length + 1) + self.sources.lengths  # a target token costs more

    def model_settings(self) -> dict[str, Any]:
        return super().model_settings() | (
            {} if self.tokenizer.restored else {"start_token": self.eos, "eos": self.eos}
        )

    def model_defaults(self) -> dict[str, Any]:
        return {"architecture": "encoder_decoder"}

    def check(self, model: Any) -> None:
        check_translator(model, "seq2seq")
        longest = max(int(side.lengths.max()) for side in (self.sources, self.targets))
        check_fits(model, longest, f"train.length={self.length}")
        for module in ("sacrebleu", "rouge_score"):
            require(module, "metrics", "task=seq2seq")

    def suited_to(self, model: Any) -> Task:
        suited = copy.copy(self)
        suited.start = model.start_token
        return suited

    def collate(self, indices: Tensor) -> Batch:
        (source, source_mask), (targets, mask) = self.sources.padded(indices), self.targets.padded(indices, IGNORED)
        inputs = F.pad(targets[:, :-1].clamp(min=0), (1, 0), value=self.start)
        return {"source": source, "source_mask": source_mask, "inputs": inputs, "mask": mask, "targets": targets}

    def loss(self, model: Forward, batch: Batch) -> Loss:
        source = {name: batch[name] for name in ("source", "source_mask")}
        out = model(batch["inputs"], batch["mask"], **source, **for_head(model, batch["targets"], self.smoothing))
        return token_loss(out, batch, smoothing=self.smoothing)

    def metrics(self, model: Any, val_loss: float) -> dict[str, float]:
        most = model.max_new_tokens or min(self.length, model.stacks[-1].limit or self.length)
        guesses = [""] * len(self.references)
        for indices in self.held_out(METRIC_BATCH):
            sources = [row[real].tolist() for row, real in zip(*self.sources.padded(indices), strict=True)]
            for index, result in zip(indices.tolist(), model.generate(sources, most, seed=0), strict=True):
                guesses[index - self.training_size] = self.tokenizer.text(result.tokens).strip()
        return overlap_scores(guesses, self.references)


def overlap_scores(guesses: list[str], references: list[str]) -> dict[str, float]:
    bleu = require("sacrebleu", "metrics", "task=seq2seq").corpus_bleu(guesses, [references], force=True).score
    # rouge-score's own splitter agrees with this one on ASCII, and drops every other letter.
    words = SimpleNamespace(tokenize=lambda text: re.findall(r"[^\W_]+", text.lower()))
    scorer = require("rouge_score.rouge_scorer", "metrics", "task=seq2seq").RougeScorer(ROUGES, tokenizer=words)
    scores = [scorer.score(reference, guess) for reference, guess in zip(references, guesses, strict=True)]
    return {"bleu": bleu, **{name: 100 * fmean(score[name].fmeasure for score in scores) for name in ROUGES}}
