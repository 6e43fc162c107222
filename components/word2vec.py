"""An embedding that starts from Word2Vec vectors."""

import logging
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from plugformer.components.embeddings import Token
from plugformer.components.weights import Linear
from plugformer.registry.contracts.tokenizer import Tokenizer
from plugformer.registry.errors import ConfigError, InputError
from plugformer.registry.extras import require
from plugformer.registry.options import Count


class Word2Vec(Token):
    """A table that starts from a text or binary Word2Vec file (Mikolov et al. 2013), and stays so if `frozen`.

    Vectors of another `width` than `dim` go through a learned projection. A token that the file lacks starts at
    random, with the vectors' spread. The file is read only for a new model: a checkpoint holds the table.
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
        vectors, table = read_vectors(self.path), self.tokens.weight
        if (width := vectors.vector_size) != table.shape[1]:
            raise ConfigError(
                f"embedding.path={self.path} holds vectors of width {width}, not {table.shape[1]}. "
                f"Set embedding.width={width}, or dim={width}."
            )
        if tokenizer is None:
            size, words = len(table), vectors.index_to_key[: len(table)]
        else:
            size = tokenizer.vocab_size
            words = [tokenizer.decode([token]).strip() for token in range(size)]
        index = vectors.key_to_index
        rows = {t: row for t, word in enumerate(words) if (row := index.get(word, index.get(word.lower()))) is not None}
        if not rows:
            raise ConfigError(
                f"embedding.path={self.path} holds none of the tokens. Use tokenizer=word, or another file."
            )
        found = torch.from_numpy(vectors.vectors[list(rows.values())])
        if not found.isfinite().all():
            raise InputError(f"embedding.path={self.path} holds numbers that are not finite.")
        table.mul_(found.square().mean().sqrt() / table.square().mean().sqrt())
        table[list(rows)] = found
        return [f"{self.path} covers {len(rows):,} of {size:,} tokens ({len(rows) / size:.1%})."]


def read_vectors(path: Path) -> Any:
    """Word2Vec's two formats, and GloVe's, which is the text one without the first line."""
    gensim = require("gensim", "vectors", "embedding=word2vec")
    logging.getLogger("gensim").setLevel(logging.ERROR)
    try:
        with gensim.utils.open(path.resolve().as_posix(), "rb") as file:
            first, second = file.readline(1 << 20).split(), file.readline(1 << 20).split()
        counted = len(first) == 2 and all(map(bytes.isdigit, first))
        binary = counted and not (len(second) == int(first[1]) + 1 and all(map(_is_number, second[1:])))
        return gensim.models.KeyedVectors.load_word2vec_format(path.resolve(), binary=binary, no_header=not counted)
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
