"""Input embeddings: from token ids or pixels to [batch, length, dim] vectors."""

import logging
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from plugformer.components.staging import check_on_host
from plugformer.components.weights import Linear, Table, embedding_matrix
from plugformer.registry.contracts.parts import Embedding, ImageFormat
from plugformer.registry.contracts.tokenizer import Tokenizer
from plugformer.registry.errors import ConfigError, InputError
from plugformer.registry.extras import require
from plugformer.registry.options import Count, Index, Positive

Size = Count | tuple[Count, Count]


class Token(Embedding):
    """Token embedding: looks up [batch, length] ids in a [vocab_size, dim] matrix.

    `scale` multiplies the vectors by sqrt(dim), and `multiplier` by a constant (Granite). `segments` adds BERT's
    segment (token type) embeddings.
    """

    graph_safe = True

    def __init__(
        self, dim: int, vocab_size: int, *, scale: bool = False, multiplier: Positive = 1.0, segments: Index = 0
    ) -> None:
        super().__init__()
        self.tokens = Table(vocab_size, dim)
        self.segments = Table(segments, dim) if segments else None
        self.segment_count, self._vocab_size = segments, vocab_size
        self.scale = multiplier * (dim**0.5 if scale else 1.0)
        self.tokens.power_of_dim = 0.5 if scale else 0.0

    def forward(self, inputs: Tensor, segments: Tensor | None = None) -> Tensor:
        x = _look_up(self.tokens, inputs, "token", "vocab_size")
        if self.scale != 1:
            x = x * self.scale
        if self.segments is None:
            if segments is not None:
                raise InputError("segments were given, but embedding.segments=0. Set embedding.segments=2.")
            return x
        if segments is None:
            return x + embedding_matrix(self.segments, self.segment_count, x.device)[0]
        return x + _look_up(self.segments, segments, "segment", "embedding.segments")

    def table(self) -> Tensor:
        """The embedding matrix. A wrapper such as peft's is called on every id, since its `weight` omits the LoRA."""
        if isinstance(self.tokens, nn.Embedding):
            return self.tokens.weight
        return embedding_matrix(
            self.tokens, _num_embeddings(self.tokens) or self._vocab_size, next(self.parameters()).device
        )


class Patch(Embedding):
    """Patch embedding: projects each patch of an image, after a learned class token (ViT, Dosovitskiy et al. 2021).

    Maps [batch, channels, height, width] to [batch, 1 + patches, dim], with the patches row by row. A size is one
    number or [height, width]. The input is already normalised: `mean`, `std` and `resample` say how an image file
    becomes that, so that training and prediction agree.
    """

    graph_safe = True
    image_format: ImageFormat
    check_with = ({"image_size": 8, "patch_size": 4}, {"image_size": (4, 6), "patch_size": (2, 3), "channels": 1})

    def __init__(
        self,
        dim: int,
        *,
        image_size: Size = 224,
        patch_size: Size = 16,
        channels: Count = 3,
        class_token: bool = True,
        mean: tuple[float, ...] = (0.5,),
        std: tuple[Positive, ...] = (0.5,),
        resample: Literal["nearest", "bilinear", "bicubic", "lanczos"] = "bilinear",
    ) -> None:
        super().__init__()
        height, width = _height_and_width(image_size)
        self.patch = _height_and_width(patch_size)
        if height % self.patch[0] or width % self.patch[1]:
            raise ConfigError(
                f"embedding.patch_size={patch_size} does not divide embedding.image_size={image_size}, so the edge "
                "of each image would be lost. Change one of them."
            )
        for key, values in (("mean", mean), ("std", std)):
            if len(values) not in (1, channels):
                raise ConfigError(f"embedding.{key}={list(values)} needs one value, or one per channel ({channels}).")
        mean, std = (values * (channels // len(values)) for values in (mean, std))
        self.image_format = ImageFormat(height, width, channels, mean, std, resample)
        self.grid = (height // self.patch[0], width // self.patch[1])
        self.length = self.grid[0] * self.grid[1] + (1 if class_token else 0)
        self.projection = Linear(channels * self.patch[0] * self.patch[1], dim, bias=True, role="embedding")
        self.class_token = Table(1, dim) if class_token else None

    def forward(self, inputs: Tensor) -> Tensor:
        shape = [self.image_format.channels, self.image_format.height, self.image_format.width]
        if list(inputs.shape[1:]) != shape or not inputs.is_floating_point() or not len(inputs):
            raise InputError(
                f"embedding=patch takes floats of shape [batch, {', '.join(map(str, shape))}], not "
                f"{list(inputs.shape)} of {inputs.dtype}. Resize them, or set embedding.image_size and .channels."
            )
        tiles = inputs.reshape(len(inputs), -1, self.grid[0], self.patch[0], self.grid[1], self.patch[1])
        patches = tiles.permute(0, 2, 4, 1, 3, 5).flatten(3).flatten(1, 2)
        x: Tensor = self.projection(patches.to(next(self.projection.parameters()).dtype))
        if self.class_token is None:
            return x
        return torch.cat([embedding_matrix(self.class_token, 1, x.device).expand(len(x), 1, -1), x], 1)

    def example(self, rows: int) -> Tensor:
        return torch.randn(rows, self.image_format.channels, self.image_format.height, self.image_format.width)


def _height_and_width(size: Size) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else size


def _look_up(embedding: Table, ids: Tensor, what: str, key: str) -> Tensor:
    if ids.ndim != 2 or ids.dtype not in (torch.int64, torch.int32) or not ids.numel():
        raise InputError(
            f"{what} ids must be a non-empty [batch, length] tensor of int64 or int32, "
            f"not {list(ids.shape)} of {ids.dtype}."
        )
    # Where the ids cannot be read here, as under torch.compile, PyTorch's own bounds check is the only one.
    if not torch.compiler.is_compiling() and (rows := _num_embeddings(embedding)) is not None:
        check_on_host((key, rows), ids, partial(_check_range, rows, what, key))
    vectors: Tensor = embedding(ids)
    return vectors


def _check_range(rows: int, what: str, key: str, ids: Tensor) -> None:
    lowest, highest = torch.stack(ids.aminmax()).tolist()
    if lowest < 0 or highest >= rows:
        raise InputError(
            f"{what} id {lowest if lowest < 0 else highest} is out of range for {key}={rows}. "
            f"Use ids from 0 to {rows - 1}, or raise {key}."
        )


def _num_embeddings(embedding: nn.Module) -> int | None:
    """The size of an embedding, or of the one inside a wrapper."""
    for module in embedding.modules():
        if isinstance(module, nn.Embedding):
            return module.num_embeddings
    return None


class Word2Vec(Token):
    """Token embedding that starts from pretrained Word2Vec or GloVe vectors (Mikolov et al. 2013).

    Maps [batch, length] ids to [batch, length, dim]. `path` is a text or binary file, and `frozen` keeps its vectors
    fixed. Vectors of another `width` than `dim` go through a learned projection. A token that the file lacks starts
    at random, at the vectors' scale. The file is read only for a new model: a checkpoint holds the embedding.
    """

    graph_safe = True

    def __init__(
        self, dim: int, vocab_size: int, *, path: str, frozen: bool = False, width: Count | None = None
    ) -> None:
        super().__init__(width or dim, vocab_size)
        self.path = Path(path).expanduser()
        self.tokens.weight.requires_grad_(not frozen)
        self.projection = None if width in (None, dim) else Linear(width or dim, dim)

    def forward(self, inputs: Tensor, segments: Tensor | None = None) -> Tensor:
        x = super().forward(inputs, segments)
        return x if self.projection is None else self.projection(x)

    def table(self) -> Tensor:
        return super().table() if self.projection is None else self.projection(super().table())

    def prime(self, tokenizer: Tokenizer | None) -> list[str]:
        """A token takes the vector of its text, or else of its lower case. With no tokenizer, id n is word n."""
        vectors = read_vectors(self.path)
        weight = self.tokens.weight
        if (width := vectors.vector_size) != weight.shape[1]:
            raise ConfigError(
                f"embedding.path={self.path} holds vectors of width {width}, not {weight.shape[1]}. "
                f"Set embedding.width={width}, or dim={width}."
            )
        if tokenizer is None:
            size = len(weight)
            words = vectors.index_to_key[: len(weight)]
        else:
            size = tokenizer.vocab_size
            words = [tokenizer.decode([token]).strip() for token in range(size)]
        index = vectors.key_to_index
        rows = {}
        for token, word in enumerate(words):
            row = index.get(word, index.get(word.lower()))
            if row is not None:
                rows[token] = row
        if not rows:
            raise ConfigError(
                f"embedding.path={self.path} holds none of the tokens. Use tokenizer=word, or another file."
            )
        found = torch.from_numpy(vectors.vectors[list(rows.values())])
        if not found.isfinite().all():
            raise InputError(f"embedding.path={self.path} holds numbers that are not finite.")
        weight.mul_(found.square().mean().sqrt() / weight.square().mean().sqrt())
        weight[list(rows)] = found
        return [f"{self.path} covers {len(rows):,} of {size:,} tokens ({len(rows) / size:.1%})."]


def read_vectors(path: Path) -> Any:
    """Word2Vec's two formats, and GloVe's, which is the text one without the first line."""
    gensim = require("gensim", "vectors", "embedding=word2vec")
    logging.getLogger("gensim").setLevel(logging.ERROR)
    try:
        with gensim.utils.open(path.resolve().as_posix(), "rb") as file:
            first, second = file.readline(1 << 20).split(), file.readline(1 << 20).split()
        has_header = len(first) == 2 and all(map(bytes.isdigit, first))
        binary = has_header and not (len(second) == int(first[1]) + 1 and all(map(_is_number, second[1:])))
        return gensim.models.KeyedVectors.load_word2vec_format(path.resolve(), binary=binary, no_header=not has_header)
    except OSError as error:
        raise InputError(f"embedding.path={path} cannot be read: {error.strerror or error}.") from None
    except (ValueError, EOFError, IndexError, TypeError, MemoryError) as error:
        raise InputError(
            f"embedding.path={path} is not a Word2Vec file ({str(error)[:80]}). "
            "In gensim, write one with model.wv.save_word2vec_format."
        ) from None


def _is_number(text: bytes) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True
