"""Writing a safetensors file piece by piece. The library's own writer needs all the tensors in memory at once."""

import json
import struct
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

HEADER_LENGTH = struct.Struct("<Q")


def write_tensors(
    path: Path, layout: Mapping[str, Tensor], blocks: Iterable[Tensor], metadata: Mapping[str, str] | None = None
) -> None:
    """`layout` gives only names, shapes and dtypes. `blocks` gives the values, in that order and on any device.

    A block is a whole tensor, or the next rows of one.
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


def _bytes_of(tensor: Tensor) -> memoryview:
    flat = tensor.detach().cpu().contiguous().as_strided([tensor.numel()], [1])
    return flat.view(torch.uint8).numpy().data


@cache
def _name_of(dtype: torch.dtype) -> str:
    """What the library calls it in a header."""
    header = safetensors.torch.save({"empty": torch.empty(0, dtype=dtype, device="cpu")})[HEADER_LENGTH.size :]
    return str(json.loads(header)["empty"]["dtype"])
