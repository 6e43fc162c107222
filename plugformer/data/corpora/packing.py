"""The one definition of a document's tokens, for training, scoring and prompting.

A document opens with what its tokenizer puts before a prompt (a BOS), or else with EOS, and closes with EOS. Where
EOS does both, one token closes a document and opens the next. A single stream gets the BOS alone.
"""

import hashlib
import unicodedata
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from plugformer.composition.spec import Tree
from plugformer.registry.contracts.data import Passage
from plugformer.registry.contracts.tokenizer import Tokenizer, with_opening

POSITION = "q"
"""The type code of stored positions. It means int64 to both NumPy and `array`."""


@dataclass(frozen=True)
class Stream:
    """One split's tokens. The arrays are NumPy's, perhaps mapped from files."""

    ids: Any
    starts: Any
    """Where each opening begins. They are stored since a text may hold any token, as chat turns hold EOS."""
    unscored: int
    """How many tokens from each start on are never targets. 0 where the opening also closes the document before."""

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def targets(self) -> int:
        """How many tokens are scored. The very first never is."""
        return len(self) - max(1, self.unscored * len(self.starts))

    def windows(self, starts: Tensor, length: int) -> Tensor:
        """[rows, length] ids. Past the end, the last token repeats."""
        return torch.from_numpy(self.ids[np.minimum(_positions(starts, length), len(self) - 1)].astype(np.int64))

    def offsets(self, starts: Tensor, length: int) -> Tensor:
        """For the same windows, how far each token is from the latest opening; a large number if there is none."""
        positions = _positions(starts, length)
        if not len(self.starts):
            return torch.full(positions.shape, len(self))
        latest = np.searchsorted(self.starts, positions, "right") - 1
        return torch.from_numpy(np.where(latest < 0, len(self), positions - self.starts[latest]))

    def last_start(self, after: int, position: int) -> int | None:
        """The latest opening that is later than `after`, up to and with `position`."""
        index = int(np.searchsorted(self.starts, position, "right"))
        return int(self.starts[index - 1]) if index and self.starts[index - 1] > after else None


@dataclass(frozen=True)
class MarkedStream(Stream):
    """Tokens that another program wrote. It stored no openings, so each `boundary` token is taken for one."""

    boundary: int

    def offsets(self, starts: Tensor, length: int) -> Tensor:
        """0 at a boundary token and 1 elsewhere. With `unscored` at 0, callers only ask where documents start."""
        return (self.windows(starts, length) != self.boundary).long()

    def last_start(self, after: int, position: int) -> int | None:
        (found,) = np.nonzero(self.ids[after + 1 : position + 1] == self.boundary)
        return after + 1 + int(found[-1]) if len(found) else None


@dataclass(frozen=True)
class Corpus:
    training: Stream
    held_out: Stream
    held_out_bytes: int | None
    """None where the text is not known."""
    held_out_hash: str
    """A hash of the held-out text, so the same under every tokenizer."""
    lossless: bool
    """Whether the held-out tokens give their text back."""
    opening: tuple[int, ...]
    boundary: int | None
    """The token that closes each document; None in a single stream."""
    notes: list[str]


def write_split(
    text: Iterable[Passage], tokenizer: Tokenizer, bos: list[int], dtype: str, files: Sequence[IO[bytes]], scored: bool
) -> Tree:
    """Write the framed tokens and the openings' positions to two files, and return what was counted on the way.

    Only a `scored` split is decoded again, to see whether its tokens keep all of its text.
    """
    (ids, starts), digest = files, hashlib.sha256()
    facts: Tree = {"size": 0, "starts": 0, "documents": 0, "bytes": 0, "unknown": 0, "closed": 0, "lossless": scored}

    def write(tokens: list[int], opens: bool = False) -> None:
        if opens:
            starts.write(array(POSITION, [facts["size"]]))
        ids.write(array(dtype, tokens))
        facts["size"], facts["starts"] = facts["size"] + len(tokens), facts["starts"] + opens

    for passage in text:
        tokens, opening = tokenizer.encode(passage.text), [] if facts["size"] else bos
        if passage.opens:
            closing = [tokenizer.reserve("eos")]
            opening = bos or closing
            if facts["size"] and opening != closing:
                write(closing)
            facts["closed"] += tokens[-1:] == closing
        write(with_opening(opening, tokens), opens=bool(opening))
        facts["documents"] += passage.opens
        facts["bytes"] += len(raw := passage.text.encode())
        facts["lossless"] = facts["lossless"] and _normalised(tokenizer.decode(tokens)) == _normalised(passage.text)
        digest.update(b"\xfe" * passage.opens + raw)
        facts["unknown"] += 0 if tokenizer.unknown_id is None else tokens.count(tokenizer.unknown_id)
    if facts["documents"]:
        write(closing, opens=(bos or closing) == closing)
    return facts | {"text_hash": digest.hexdigest()[:16]}


def _normalised(text: str) -> str:
    """Without the differences that even a lossless tokenizer may make: leading spaces and Unicode normalisation."""
    return unicodedata.normalize("NFC", text).lstrip(" ")


def _positions(starts: Tensor, length: int) -> Any:
    return (starts.view(-1, 1) + torch.arange(length)).numpy()
