"""From token ids to vectors."""

import torch
from torch import Tensor

from plugformer.components.inspection import readable
from plugformer.components.weights import Table
from plugformer.registry.contracts.parts import Embedding
from plugformer.registry.errors import InputError
from plugformer.registry.options import Index


class Token(Embedding):
    """A table lookup; `scale` multiplies it by sqrt(dim), and `segments` adds BERT's sentence-type vectors."""

    def __init__(self, dim: int, vocab_size: int, *, scale: bool = False, segments: Index = 0) -> None:
        super().__init__()
        self.tokens = Table(vocab_size, dim)
        self.segments = Table(segments, dim) if segments else None
        self.scale = dim**0.5 if scale else None

    def forward(self, inputs: Tensor, segments: Tensor | None = None) -> Tensor:
        x = _look_up(self.tokens, inputs, "token", "vocab_size")
        if self.scale is not None:
            x = x * self.scale
        if self.segments is None:
            if segments is not None:
                raise InputError("segments were given, but embedding.segments=0. Set embedding.segments=2.")
            return x
        if segments is None:
            return x + self.segments.weight[0]
        return x + _look_up(self.segments, segments, "segment", "embedding.segments")

    def table(self) -> Tensor:
        return self.tokens.weight


def _look_up(table: Table, ids: Tensor, what: str, key: str) -> Tensor:
    if ids.ndim != 2 or ids.dtype not in (torch.int64, torch.int32) or not ids.numel():
        raise InputError(
            f"{what} ids must be a non-empty [batch, length] tensor of int64 or int32, "
            f"not {list(ids.shape)} of {ids.dtype}."
        )
    rows = table.num_embeddings
    if readable(ids):
        lowest, highest = torch.stack(ids.aminmax()).tolist()
        if lowest < 0 or highest >= rows:
            raise InputError(
                f"{what} id {lowest if lowest < 0 else highest} is out of range for {key}={rows}. "
                f"Use ids from 0 to {rows - 1}, or raise {key}."
            )
    vectors: Tensor = table(ids)
    return vectors
