"""Text as one stream of token ids. A large corpus is tokenised once, into files that are then memory-mapped."""

import hashlib
import inspect
import io
import json
import math
import os
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate, chain
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor

from plugformer.composition.spec import Tree
from plugformer.data.files import FileData
from plugformer.registry.contracts.data import Passage, TextData, passages
from plugformer.registry.contracts.tokenizer import Tokenizer
from plugformer.registry.errors import InputError
from plugformer.utils.storage import replacing, write_json

FORMAT = 1
CACHED_ABOVE = 4_000_000
"""Characters."""
MOST_FITTED = 32_000_000
"""A vocabulary is learnt from about this many characters at most, which bounds the memory that learning takes."""
SPLITS = ("training", "held_out")


@dataclass(frozen=True)
class Stream:
    ids: Any
    """A NumPy array, perhaps mapped from a file."""

    def __len__(self) -> int:
        return len(self.ids)

    def windows(self, starts: Tensor, length: int) -> Tensor:
        return torch.from_numpy(self.ids[(starts.view(-1, 1) + torch.arange(length)).numpy()].astype(np.int64))


@dataclass(frozen=True)
class Corpus:
    training: Stream
    held_out: Stream
    held_out_bytes: int
    boundary: int | None
    """The token before and after each document; None in a single stream."""
    notes: list[str]


def tokenise(data: TextData, tokenizer: Tokenizer) -> Corpus:
    """Fit the tokenizer, unless it came with a checkpoint, and encode both splits."""
    try:
        return _tokenise(data, tokenizer)
    except InputError as error:
        names = [str(path) for path in data.paths] if isinstance(data, FileData) else []
        if not names or any(name in str(error) for name in names):
            raise
        raise InputError(f"{' or '.join(names)}: {error}") from None


def _tokenise(data: TextData, tokenizer: Tokenizer) -> Corpus:
    entry = cache_folder() / _key(data, tokenizer)
    if (cached := _from_cache(entry, tokenizer)) is not None:
        return cached
    texts = [passages(text) for text in data.texts()]
    if not any(size > CACHED_ABOVE for size in accumulate(len(passage.text) for passage in chain(*texts))):
        buffers = [io.BytesIO(), io.BytesIO()]
        facts = _encode(texts, tokenizer, buffers)
        return _corpus(facts, [np.frombuffer(buffer.getvalue(), facts["dtype"]) for buffer in buffers], tokenizer)
    entry.mkdir(parents=True, exist_ok=True)
    with FileLock(entry / ".lock"):  # the other ranks and jobs wait, and then find it done
        if (cached := _from_cache(entry, tokenizer)) is None:
            for leftover in entry.glob(".*.partial"):
                leftover.unlink()
            with (
                replacing(entry / SPLITS[0]) as first,
                replacing(entry / SPLITS[1]) as second,
                first.open("wb") as training,
                second.open("wb") as held_out,
            ):
                facts = _encode(texts, tokenizer, [training, held_out])
            facts["notes"] += dict.fromkeys(data.notes)  # a later run does not read the source, and still counts
            write_json(entry / "corpus.json", facts | {"tokenizer": None if tokenizer.restored else tokenizer.state()})
            cached = _from_cache(entry, tokenizer)
    assert cached is not None
    return cached


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "plugformer")
    return Path(os.environ.get("PLUGFORMER_CACHE") or default).expanduser() / "tokens"


def _key(data: TextData, tokenizer: Tokenizer) -> str:
    try:  # a tokenizer that is being worked on must not be served its old tokens
        code = Path(inspect.getfile(type(tokenizer))).read_bytes()
    except (OSError, TypeError):
        code = repr(id(type(tokenizer))).encode()
    state = json.dumps([tokenizer.state(), tokenizer.reserved]) if tokenizer.restored else None
    return hashlib.sha256(repr((FORMAT, data.fingerprint(), tokenizer.choice, state, code)).encode()).hexdigest()[:32]


def _from_cache(entry: Path, tokenizer: Tokenizer) -> Corpus | None:
    """None if the entry is missing or damaged."""
    try:
        facts = json.loads((entry / "corpus.json").read_text("utf-8"))
        arrays = [
            np.memmap(entry / split, facts["dtype"], "r", shape=(size,)) if size else np.empty(0)
            for split, size in zip(SPLITS, facts["sizes"], strict=True)
        ]
    except (OSError, ValueError, KeyError):
        return None
    if not tokenizer.restored:
        tokenizer.restore(facts["tokenizer"])
    facts["notes"].append(f"The tokens are cached in {entry}.")
    return _corpus(facts, arrays, tokenizer)


def _corpus(facts: Tree, arrays: list[Any], tokenizer: Tokenizer) -> Corpus:
    boundary = tokenizer.reserve("eos") if any(facts["documents"]) else None
    packed = "" if boundary is None else ", packed from {:,} and {:,} documents".format(*facts["documents"])
    summary = "{:,} training and {:,} validation tokens".format(*facts["sizes"]) + packed + "."
    return Corpus(Stream(arrays[0]), Stream(arrays[1]), facts["bytes"][1], boundary, [summary, *facts["notes"]])


def _encode(texts: list[Iterable[Passage]], tokenizer: Tokenizer, files: Iterable[IO[bytes]]) -> Tree:
    notes = [] if tokenizer.restored else _fit(tokenizer, *texts)
    dtype = "H" if tokenizer.total_size < 2**16 else "I"  # 16 or 32 bits, to both NumPy and `array`
    facts: Tree = {"format": FORMAT, "dtype": dtype, "sizes": [], "documents": [], "bytes": [], "notes": notes}
    for text, file in zip(texts, files, strict=True):
        documents = size = 0
        for passage in text:
            ids = tokenizer.encode(passage.text)
            file.write(array(dtype, [tokenizer.reserve("eos"), *ids] if passage.opens else ids))
            documents, size = documents + passage.opens, size + len(passage.text.encode())
        if documents:
            file.write(array(dtype, [tokenizer.reserve("eos")]))
        facts["sizes"].append(file.tell() // np.dtype(dtype).itemsize)
        facts["documents"].append(documents)
        facts["bytes"].append(size)
    return facts


def _fit(tokenizer: Tokenizer, training: Iterable[Passage], held_out: Iterable[Passage]) -> list[str]:
    """Passages that are left out of the sample are offered with the held-out ones, so the alphabet is whole."""
    stride = max(1, math.ceil(sum(len(passage.text) for passage in training) / MOST_FITTED))

    def sample(chosen: bool) -> Iterator[str]:
        return (passage.text for index, passage in enumerate(training) if (index % stride == 0) == chosen)

    rest = (passage.text for passage in held_out)
    tokenizer.fit(sample(True), chain(sample(False), rest) if stride > 1 else rest)
    return [f"The tokenizer learnt from one training passage in {stride}."] if stride > 1 else []
