"""BLEU and ROUGE, with words found in a way that suits the script."""

import re
import unicodedata
from statistics import fmean
from types import SimpleNamespace
from typing import Literal

from plugformer.registry.extras import require
from plugformer.utils.scripts import HAN, KANA, UNSPACED, marks

ROUGES = ("rouge1", "rouge2", "rougeL")
BleuTokenizer = Literal["auto", "13a", "intl", "zh", "char", "none"]


def bleu_tokenizer_for(references: list[str]) -> BleuTokenizer:
    """sacreBLEU's default, unless a good share of the letters are of a script without spaces between words."""
    letters = "".join(filter(str.isalpha, "".join(references)))
    unspaced, han, kana = (len(re.findall(f"[{script}]", letters)) for script in (UNSPACED, HAN, KANA))
    if unspaced * 5 <= len(letters):
        return "13a"
    return "zh" if han * 2 > unspaced and kana * 20 < han else "char"


def overlap_scores(guesses: list[str], references: list[str], tokenizer: BleuTokenizer = "auto") -> dict[str, float]:
    tokenizer = bleu_tokenizer_for(references) if tokenizer == "auto" else tokenizer
    sacrebleu = require("sacrebleu", "metrics", "task=seq2seq")
    bleu = sacrebleu.corpus_bleu(guesses, [references], force=True, tokenize=tokenizer).score
    rouge = require("rouge_score.rouge_scorer", "metrics", "task=seq2seq")
    scorer = rouge.RougeScorer(ROUGES, tokenizer=SimpleNamespace(tokenize=rouge_words))
    scores = [scorer.score(reference, guess) for reference, guess in zip(references, guesses, strict=True)]
    return {"bleu": bleu, **{name: 100 * fmean(score[name].fmeasure for score in scores) for name in ROUGES}}


def rouge_words(text: str) -> list[str]:
    """On ASCII this is rouge-score's own splitter, which drops every other letter. Without spaces, it takes letters."""
    letter, mark = rf"[^\W_{UNSPACED}]", f"[{marks()}]"
    return re.findall(rf"{letter}(?:{letter}|{mark})*|[^\W_]{mark}*", unicodedata.normalize("NFC", text.lower()))
