"""File formats: undoing compression, and telling which `data=` reads a file."""

import bz2
import gzip
import lzma
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from plugformer.registry.extras import require

LLMC_TYPES = {20240520: "uint16", 20240801: "uint32"}
"""The type of a token, by the number that opens a file of llm.c."""
NPY, PARQUET, ARROW_FILE, ARROW_STREAM = b"\x93NUMPY", b"PAR1", b"ARROW1", b"\xff\xff\xff\xff"
SUFFIXES = {
    "text": (".txt", ".md"),
    "jsonl": (".jsonl", ".ndjson", ".json"),
    "csv": (".csv", ".tsv"),
    "conll": (".conll", ".conllu"),
    "parquet": (".parquet", ".pq", ".parq", ".arrow", ".feather", ".ipc"),
    "tokens": (".bin", ".npy"),
}
"""The file suffixes of each `data=`."""
ADVICE = {
    PARQUET: "It is a Parquet file, which data=parquet reads.",
    **dict.fromkeys((ARROW_FILE, ARROW_STREAM), "It is an Arrow file, which data=parquet reads."),
    NPY: "It is a NumPy array, which data=tokens reads.",
    **{n.to_bytes(4, "little"): "It is a token file of llm.c, which data=tokens reads." for n in LLMC_TYPES},
    b"\x1f\x8b\x08": "It is compressed with gzip. A text format is read so if its name ends in .gz.",
    b"\x28\xb5\x2f\xfd": "It is compressed with zstd. A text format is read so if its name ends in .zst.",
    b"PK\x03\x04": "It is a zip archive or a workbook. Unpack it, or save the sheet as CSV for data=csv.",
}
"""What to tell the user about a file in the wrong format, by its magic number."""
DAMAGED = (OSError, EOFError, zlib.error, lzma.LZMAError)
"""What reading a compressed file may raise."""


def _open_zstd(path: Path) -> Any:
    return require("pyarrow", "data", f"Reading {path}").input_stream(str(path), compression="zstd")


COMPRESSED: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    **dict.fromkeys((".zst", ".zstd"), _open_zstd),
}


def open_bytes(path: Path) -> Any:
    """The content of a file, which its last suffix may say is compressed."""
    opener = COMPRESSED.get(path.suffix.lower())
    return path.open("rb", buffering=0) if opener is None else opener(path)


def suffix_of(path: Path) -> str:
    """The suffix that names the format: `.jsonl` for a.jsonl.gz."""
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSED else path).suffix.lower()


def reader_for(path: Path) -> str | None:
    """The `data=` that a file's name asks for."""
    return next((reader for reader, suffixes in SUFFIXES.items() if suffix_of(path) in suffixes), None)


def first_bytes(path: Path, count: int = 8) -> bytes:
    with path.open("rb") as file:
        return file.read(count)


def advice(path: Path, failed: str = "") -> str:
    """What to do with a file that the reader `failed` could not read, if it looks like another format."""
    head = b"" if path.suffix.lower() in COMPRESSED or not path.is_file() else first_bytes(path)
    if known := next((text for magic, text in ADVICE.items() if head.startswith(magic)), None):
        return known
    reader = reader_for(path)
    return "" if reader in (None, failed) else f"By its name, it is a file for data={reader}."
