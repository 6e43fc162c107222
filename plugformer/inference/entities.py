"""From a tag for each token to entities with character offsets."""

import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from tokenizers import Regex, pre_tokenizers

from plugformer.registry.contracts.tokenizer import Encoding

WORDS = pre_tokenizers.Split(Regex(r"[@#]?[\w&&\P{Han}]+|\S"), "removed", invert=True)
"""Runs of letters and digits. Each other sign, and each Chinese character, is a word alone."""
TAG = re.compile(r"([BIESLU])(?:[-_](.+))?")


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
