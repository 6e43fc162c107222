"""Hashing a split so that its repeats can be found: shingles (overlapping n-grams), and short documents whole.

A split is read as a row of symbols. Those of text are its UTF-8 bytes without white space, so that neither line ends
nor the cuts between documents hide a copy. Those of tokens are their ids. Checkpoints store these hashes, so they must
not change.
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from plugformer.registry.contracts.data import Passage
from plugformer.registry.contracts.tokenizer import Tokenizer

TEXT = "text"
"""The unit of text. That of tokens is the type that their ids are cut to: "uint8" for characters, or "uint16"."""
SHINGLE = 48
"""The bytes in a shingle: about ten words, or 24 subword tokens."""
SHORT_DOCUMENT = 512
"""A document of up to so many bytes is also hashed whole, since a sample of shingles could miss it."""
RANK_BITS = 5
SAMPLED = 2 ** (64 - RANK_BITS) - 1
"""A limit that keeps one shingle in 32. A hash starts with a rank that its first eight bytes decide, so these shingles
are found without hashing the others, and at the same places in every copy of a text."""
BLOCK, MARGIN = 1 << 17, 1 << 11
"""A split is hashed a block at a time. Each runs `MARGIN` into the next, so that nothing is lost at the cut."""
MULTIPLIERS = np.frombuffer(hashlib.shake_128(b"shingles").digest(SHINGLE + 8), "<u8") | 1


@dataclass(frozen=True)
class Block:
    symbols: Any
    starts: Any
    """Where documents start among the symbols. At the end of the split, also where a further one would."""
    positions: Callable[[Any], Any]
    """From indices of symbols to positions in the split, in characters or in tokens."""
    separator: int = 0
    """How many symbols close each document, and are no part of it."""

    def shingles(self, limit: int) -> tuple[Any, Any]:
        """The index and the hash of each shingle whose hash is at most `limit`."""
        step = self.symbols.itemsize
        if (count := len(self.symbols) - SHINGLE // step + 1) < 1:
            return np.empty(0, np.int64), np.empty(0, np.uint64)
        ranks = np.ndarray(count, "<u8", self.symbols, strides=(step,)) * MULTIPLIERS[0]
        at = np.flatnonzero(ranks <= (limit | SAMPLED))
        words = np.ndarray(count, f"V{SHINGLE}", self.symbols, strides=(step,))[at].view("<u8")
        words ^= words >> 32  # a product carries bits upwards only, so the high bytes would count for too little
        hashes = (ranks[at] >> (64 - RANK_BITS) << (64 - RANK_BITS)) | (
            words.reshape(-1, SHINGLE // 8) @ MULTIPLIERS[1:] >> RANK_BITS
        )
        return (at, hashes) if limit & SAMPLED == SAMPLED else (at[hashes <= limit], hashes[hashes <= limit])

    def short_documents(self) -> tuple[Any, Any]:
        """The [documents, 2] spans of the symbols of those that lie in the block, and their hashes."""
        spans = np.stack([self.starts[:-1], self.starts[1:]], 1)
        sizes = (spans[:, 1] - spans[:, 0] - self.separator) * self.symbols.itemsize
        spans = spans[(sizes > 0) & (sizes <= SHORT_DOCUMENT)]
        symbols = self.symbols.data
        digests = (hashlib.blake2b(symbols[a : b - self.separator], digest_size=8).digest() for a, b in spans.tolist())
        return spans, np.frombuffer(b"".join(digests), "<u8")


def text_blocks(text: Iterable[Passage]) -> Iterator[Block]:
    waiting, first, has_documents = bytearray(), 0, False
    starts: list[int] = []
    for passage in text:
        if passage.opens:
            starts.append(len(waiting))
            has_documents = True
        for piece in range(0, len(passage.text), BLOCK):
            waiting += passage.text[piece : piece + BLOCK].encode(errors="surrogatepass")
            while len(waiting) >= BLOCK + MARGIN:
                utf8 = np.frombuffer(waiting[: BLOCK + MARGIN], np.uint8)
                yield _text_block(utf8, starts, first)
                first += BLOCK - int(np.count_nonzero(_continues(utf8[:BLOCK])))
                del waiting[:BLOCK]
                starts = [start - BLOCK for start in starts if start >= BLOCK]
    yield _text_block(np.frombuffer(waiting, np.uint8), [*starts, len(waiting)] if has_documents else [], first)


def _text_block(utf8: Any, starts: list[int], first: int) -> Block:
    visible = np.flatnonzero(utf8 > ord(" "))

    def positions(indices: Any) -> Any:
        offsets = np.full(indices.shape, len(utf8))
        offsets[indices < len(visible)] = visible[indices[indices < len(visible)]]
        return first + offsets - np.flatnonzero(_continues(utf8)).searchsorted(offsets)

    return Block(utf8.take(visible), visible.searchsorted(starts), positions)


def _continues(utf8: Any) -> Any:
    """Which bytes are not the first of a character: 0x80 to 0xbf."""
    return utf8.view(np.int8) < -64


def token_blocks(chunks: Iterable[Any], boundary: int | None, unit: str) -> Iterator[Block]:
    """`chunks` are arrays of ids, of any sizes."""
    waiting, size, first = [np.empty(0, np.int64)], 0, 0
    for chunk in chunks:
        waiting.append(chunk)
        size += len(chunk)
        while size >= BLOCK + MARGIN:
            ids = np.concatenate(waiting, dtype=np.int64, casting="unsafe")
            yield _token_block(ids[: BLOCK + MARGIN], boundary, unit, first, is_last=False)
            waiting, size, first = [ids[BLOCK:]], size - BLOCK, first + BLOCK
    yield _token_block(np.concatenate(waiting, dtype=np.int64, casting="unsafe"), boundary, unit, first, is_last=True)


def _token_block(ids: Any, boundary: int | None, unit: str, first: int, is_last: bool) -> Block:
    starts = np.empty(0, np.int64)
    if boundary is not None:
        starts = np.flatnonzero(np.concatenate([[first == 0], ids == boundary, [is_last]]))
    return Block(ids.astype(unit), starts, partial(_token_positions, first, len(ids)), separator=1)


def _token_positions(first: int, size: int, indices: Any) -> Any:
    return first + np.minimum(indices, size)


def encoded_blocks(text: Iterable[Passage], tokenizer: Tokenizer, unit: str) -> Iterator[Block]:
    """Text as a token file would hold it."""
    boundary = -1 if (eos := tokenizer.special("eos")) is None else eos
    chunks = (np.array([boundary] * passage.opens + tokenizer.encode(passage.text)) for passage in text)
    return token_blocks(chunks, boundary, unit)


def decoded_blocks(chunks: Iterable[Any], boundary: int | None, tokenizer: Tokenizer) -> Iterator[Block]:
    """Tokens as the text that they stand for."""

    def text() -> Iterator[Passage]:
        for chunk in chunks:
            for index, ids in enumerate(np.split(chunk, np.flatnonzero(chunk == boundary))):
                yield Passage(tokenizer.text(ids[(ids != boundary) & (ids >= 0)].tolist()), opens=index > 0)

    return text_blocks(text())
