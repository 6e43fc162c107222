"""Hashes of plain data, tokenizers and tensors. Stored runs hold them, so their values must not change."""

import hashlib
import json
import zlib
from collections.abc import Iterable

import torch
from torch import Tensor

from plugformer.registry.contracts.tokenizer import Tokenizer


def digest(*parts: object) -> str:
    """A short hash of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=repr).encode()).hexdigest()[:16]


def tokens_digest(tokenizer: Tokenizer | None) -> str:
    """Equal for tokenizers that give the same tokens."""
    return "" if tokenizer is None else digest(getattr(tokenizer.choice, "name", None), tokenizer.state())


def values_digest(tensors: Iterable[Tensor]) -> str:
    """Equal for tensors with the same values, whatever their dtypes."""
    running = hashlib.sha256()
    for tensor in tensors:
        running.update(tensor.double().numpy().tobytes())
    return running.hexdigest()


def weights_digest(weights: Iterable[tuple[str, Tensor]]) -> str:
    """A hash of named tensors. It takes a CRC of each, which is fast enough for a large model."""
    return digest({name: zlib.crc32(t.detach().flatten().view(torch.uint8).numpy().data) for name, t in weights})
