"""Writing and reading a safetensors file piece by piece.

The library's own writer needs all the tensors in memory at once. Its reader takes a whole tensor for any slice of it,
and holds up every other thread meanwhile.
"""

import json
import struct
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

HEADER_LENGTH = struct.Struct("<Q")
BLOCK_BYTES = 2**24


def write_tensors(
    path: Path, layout: Mapping[str, Tensor], blocks: Iterable[Tensor], metadata: Mapping[str, str] | None = None
) -> None:
    """`layout` gives only names, shapes and dtypes. `blocks` gives the values, in that order and on any device.

    A block is a whole tensor, or the next entries of one.
    """
    sizes = {name: tensor.numel() * tensor.dtype.itemsize for name, tensor in layout.items()}
    header: dict[str, Any] = {} if metadata is None else {"__metadata__": dict(metadata)}
    end = 0
    for name, tensor in sorted(layout.items(), key=lambda item: (-item[1].dtype.itemsize, item[0])):  # for alignment
        start, end = end, end + sizes[name]
        header[name] = {"dtype": _name_of(tensor.dtype), "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    filled = (block for block in blocks if block.numel())
    with path.open("wb") as file:
        file.write(HEADER_LENGTH.pack(len(text)) + text)
        for name, left in sizes.items():
            file.seek(HEADER_LENGTH.size + len(text) + header[name]["data_offsets"][0])
            while left:
                block = next(filled, None)
                if block is None or block.dtype != layout[name].dtype or block.nbytes > left:
                    raise ValueError(f"The values given for {name} do not fit its shape and dtype.")
                left -= file.write(_bytes_of(block))


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    first_byte: int
    shape: torch.Size
    dtype: torch.dtype

    def blocks(self, start: int, stop: int) -> Iterator[Tensor]:
        """Those entries of the flattened tensor, a few at a time."""
        size = self.dtype.itemsize
        for first in range(start, stop, BLOCK_BYTES // size):
            block = torch.empty(min(BLOCK_BYTES // size, stop - first), dtype=self.dtype, device="cpu")
            with self.path.open("rb") as file:
                file.seek(self.first_byte + first * size)
                if file.readinto(_bytes_of(block)) < block.nbytes:
                    raise ValueError(f"{self.path} has been cut short")
            yield block


def read_header(path: Path) -> tuple[dict[str, StoredTensor], dict[str, str]]:
    """The file's tensors, and its metadata. Raises SafetensorError if it is damaged."""
    with safetensors.safe_open(path, "pt", backend="pread"), path.open("rb") as file:
        header = json.loads(file.read(*HEADER_LENGTH.unpack(file.read(HEADER_LENGTH.size))))
        start, metadata = file.tell(), header.pop("__metadata__", None) or {}
    tensors = {
        name: StoredTensor(path, start + its["data_offsets"][0], torch.Size(its["shape"]), _dtype_named(its["dtype"]))
        for name, its in header.items()
    }
    return tensors, metadata


def _bytes_of(tensor: Tensor) -> memoryview:
    flat = tensor.detach().cpu().contiguous().as_strided([tensor.numel()], [1])
    return flat.view(torch.uint8).numpy().data


@cache
def _name_of(dtype: torch.dtype) -> str:
    """What the library calls it in a header."""
    header = safetensors.torch.save({"empty": torch.empty(0, dtype=dtype, device="cpu")})[HEADER_LENGTH.size :]
    return str(json.loads(header)["empty"]["dtype"])


@cache
def _dtype_named(name: str) -> torch.dtype:
    header = json.dumps({"empty": {"dtype": name, "shape": [0], "data_offsets": [0, 0]}}).encode()
    return safetensors.torch.load(HEADER_LENGTH.pack(len(header)) + header)["empty"].dtype
