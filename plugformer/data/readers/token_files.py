"""Pre-tokenised data: the token files of nanoGPT and llm.c, and NumPy arrays."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from plugformer.data.readers.columns import first_few
from plugformer.data.readers.files import (
    ADVICE,
    COMPRESSED,
    LLMC_TYPES,
    NPY,
    advice,
    files_under,
    first_bytes,
    reader_for,
)
from plugformer.data.readers.splits import FileData, ValidationShare
from plugformer.identity.data import extended_digest
from plugformer.registry.contracts.data import TokenData
from plugformer.registry.errors import InputError
from plugformer.registry.options import Index

LLMC_HEADER = 1024
SAMPLE = 4096
"""The bytes, or numbers in a row, that are looked at to see what a file with no header holds."""
USUAL_NAMES = {"validation": {"dev", "val", "valid", "validation"}, "test": {"test"}, "train": {"train", "training"}}
"""Stored fingerprints depend on these, so they must not change. `split_names.py` says how files are split."""


@dataclass(frozen=True)
class Shard:
    path: Path
    dtype: np.dtype[Any]
    offset: int
    """Bytes before the first token."""
    size: int

    def part(self, start: int, stop: int) -> "Shard":
        start, stop = (min(max(end, 0), self.size) for end in (start, stop))
        return replace(self, offset=self.offset + start * self.dtype.itemsize, size=max(0, stop - start))

    def read(self) -> Any:
        return np.fromfile(self.path, self.dtype, self.size, offset=self.offset)

    def mapped(self) -> Any:
        return np.memmap(self.path, self.dtype, "r", self.offset, (self.size,))


class Shards:
    """Indexed like one array of ids. A slice is read from the files, and an array of positions is memory-mapped.

    A file is mapped for one lookup at a time, so that neither resident pages nor open descriptors build up.
    """

    def __init__(self, shards: Sequence[Shard]) -> None:
        self.shards = [shard for shard in shards if shard.size]
        self.starts = np.cumsum([0, *(shard.size for shard in self.shards)])

    def __len__(self) -> int:
        return int(self.starts[-1])

    def between(self, start: int, stop: int) -> "Shards":
        first = max(0, int(self.starts.searchsorted(start, "right")) - 1)
        last = int(self.starts.searchsorted(stop))
        pairs = zip(self.shards[first:last], self.starts[first:last].tolist(), strict=False)
        return Shards([shard.part(start - begins, stop - begins) for shard, begins in pairs])

    def chunks(self, size: int) -> Iterator[Any]:
        """All the ids in order, in the types that the files have, which is faster than slicing."""
        for shard in self.shards:
            yield from (shard.part(first, first + size).read() for first in range(0, shard.size, size))

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            parts = self.between(*index.indices(len(self))[:2]).shards
            return np.concatenate([np.empty(0, np.int64), *(shard.read().astype(np.int64) for shard in parts)])
        owners = self.starts.searchsorted(index, "right") - 1  # the shard that holds each position
        found = np.empty(index.shape, np.int64)
        for owner in np.unique(owners):
            in_shard = owners == owner
            found[in_shard] = self.shards[owner].mapped()[index[in_shard] - self.starts[owner]]
        return found


class TokenFiles(FileData, TokenData):
    """Pre-tokenised text: token ids in a .bin or .npy file, or in a folder of shards, memory-mapped.

    A file with no header is flat `dtype`, by default uint16. With `boundary`, that token separates documents.
    """

    format_options = ("dtype", "boundary")

    def __init__(
        self,
        *,
        dtype: Literal["uint8", "uint16", "uint32", "int32", "int64"] | None = None,
        boundary: Index | None = None,
        validation: ValidationShare | None = None,
        **files: Any,
    ) -> None:
        super().__init__(validation=validation, **files)
        self.dtype, self.boundary, self.may_split = dtype, boundary, validation is None and len(self.paths) == 1

    def tokens(self) -> tuple[Shards, Shards]:
        training, *held_out = (Shards([self._shard(file) for file in side.files]) for side in self.sides)
        if held_out:
            return training, held_out[0]
        cut = int(len(training) * (1 - self.validation))
        return training.between(0, cut), training.between(cut, len(training))

    def files(self, path: Path) -> list[Path]:
        found = files_under(path)
        if not path.is_dir():
            return found
        if not (files := [file for file in found if reader_for(file) == "tokens"]):
            raise InputError(f"{path} holds no .bin or .npy files. Name others by a pattern, as in {path}/*.tokens.")
        if others := [file.name for file in found if reader_for(file) != "tokens"]:
            self.notes.append(f"{path}: not read: {first_few(others)}.")
        return files

    def fingerprint(self) -> str:
        """`may_split` in it already says that files with the usual names are split by them."""
        if not (usual := self.may_split and _usual_splits(self.paths[0], self.given[0].files)):
            return super().fingerprint()
        is_usual = [side.files for side in self.sides] == usual
        return extended_digest(self._fingerprint, {} if is_usual else {"as is": self.as_is})

    def _shard(self, path: Path) -> Shard:
        head, size = first_bytes(path, SAMPLE), path.stat().st_size
        if head.startswith(NPY):
            shard = _npy(path)
        elif (stated := LLMC_TYPES.get(int.from_bytes(head[:4], "little"))) and size >= LLMC_HEADER:
            shard = Shard(path, np.dtype(stated), LLMC_HEADER, int.from_bytes(head[8:12], "little"))
        else:
            return self._flat(path, head, size)
        if self.dtype not in (None, shard.dtype.name):
            raise InputError(f"data.dtype={self.dtype}, but {path} says it holds {shard.dtype.name}. Leave it out.")
        if size != (expected := shard.offset + shard.size * shard.dtype.itemsize):
            raise InputError(f"{path} has {size:,} bytes, and its header promises {expected:,}. Copy it again.")
        return shard

    def _flat(self, path: Path, head: bytes, size: int) -> Shard:
        dtype = np.dtype(self.dtype or "uint16")
        if path.suffix.lower() in COMPRESSED:
            raise InputError(f"{path} is compressed, so it cannot be memory-mapped. Unpack it.")
        if head.startswith(tuple(ADVICE)):
            raise InputError(f"{path} is not a file of tokens. {advice(path, 'tokens')}")
        if self.dtype is None and _is_text(head):
            raise InputError(f"{path} holds text, and not token ids. {advice(path, 'tokens') or 'Use data=text.'}")
        if size % dtype.itemsize:
            raise InputError(f"{path} has {size:,} bytes, which is no whole number of {dtype}. Set data.dtype.")
        shard = Shard(path, dtype, 0, size // dtype.itemsize)
        if not (self.as_is and self.dtype) and _is_wider(shard):
            raise InputError(
                f"{path} seems to hold wider numbers than {dtype}: every second one would be about 0. Say which with "
                f"data.dtype=uint32 or int64. If they are {dtype}, add data.dtype={dtype} data.as_is=true."
            )
        return shard


def _usual_splits(top: Path, files: Sequence[Path]) -> list[list[Path]] | None:
    """The training and the validation files, if there are both and every file has one of `USUAL_NAMES`."""
    splits: dict[str | None, list[Path]] = {}
    for file in files:
        words = set(re.split(r"[\W\d_]+", str(file.relative_to(top) if top.is_dir() else file.name).lower()))
        splits.setdefault(next((split for split, its in USUAL_NAMES.items() if words & its), None), []).append(file)
    is_complete = None not in splits and {"train", "validation"} <= splits.keys()
    return [splits["train"], splits["validation"]] if is_complete else None


def _npy(path: Path) -> Shard:
    """The rows of a matrix are read one after another."""
    try:
        array = np.load(path, mmap_mode="r", allow_pickle=False)
    except (ValueError, OSError, EOFError) as error:
        raise InputError(f"{path} cannot be read as an array of token ids: {error}") from None
    if array.dtype.kind not in "iu":
        raise InputError(f"{path} holds {array.dtype}, and token ids are whole numbers. Save them as uint16 or uint32.")
    if not array.flags.c_contiguous:
        raise InputError(f"{path} is stored column by column. Save np.ascontiguousarray of it.")
    return Shard(path, array.dtype, array.offset, array.size)


def _is_text(head: bytes) -> bool:
    """Whether the bytes are printable UTF-8. The end is ignored, since the sample may stop inside a character."""
    text = head.decode(errors="replace")[:-3]
    return bool(text) and "\N{REPLACEMENT CHARACTER}" not in text and all(c >= " " or c in "\t\r\n" for c in text)


def _is_wider(shard: Shard) -> bool:
    """Whether the numbers look like halves of wider ids: every second one, the high half, is about 0.

    They are sampled throughout the file, which may open with padding.
    """
    stride = 8 * max(SAMPLE, shard.size // 128)  # whole ids of any width
    parts = [shard.part(start, start + SAMPLE).read() for start in range(0, shard.size, stride)]
    numbers = np.concatenate([np.empty(0, shard.dtype), *parts])
    return len(numbers) >= 64 and 64 * int(numbers[1::2].max()) < int(numbers[::2].max())
