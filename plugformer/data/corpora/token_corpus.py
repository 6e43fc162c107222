"""A corpus from pre-tokenised data."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np

from plugformer.data.corpora.omission import TokensWithout, document_starts
from plugformer.data.corpora.packing import Corpus, PretokenisedStream, TokenStream
from plugformer.data.readers.token_shards import Shards
from plugformer.identity.data import token_ids_digest
from plugformer.registry.contracts.data import TokenData
from plugformer.registry.contracts.tokenizer import Tokenizer
from plugformer.registry.errors import ConfigError, InputError

CHUNK = 1 << 18


def pretokenised_corpus(data: TokenData, tokenizer: Tokenizer) -> Corpus:
    """A corpus of the ids as they are, after one pass to check that all are within the vocabulary."""
    if not tokenizer.restored:
        require_fixed_vocabulary(tokenizer)
        tokenizer.fit([], [])
    splits, boundary = data.tokens(), data.boundary
    whole = (ids.ids if isinstance(ids, TokensWithout) else ids for ids in splits)  # which is faster to read
    has_boundary = [_check(ids, tokenizer.total_size, boundary) for ids in whole]
    if boundary is not None and not any(has_boundary):
        raise InputError(f"data.boundary={boundary}, but the data holds no such token. Leave it out.")
    training, held_out = (_stream(ids, boundary) for ids in splits)
    documents = f", in {len(training.starts):,} and {len(held_out.starts):,} documents"
    is_indexed = len(training.starts) and len(held_out.starts)
    return Corpus(
        training,
        held_out,
        held_out_bytes=None,
        held_out_hash=token_ids_digest(chain(chunks_of(held_out.ids), [np.asarray(held_out.starts)])),
        lossless=False,
        opening=() if boundary is None else (boundary,),
        boundary=boundary,
        notes=[f"{len(training):,} training and {len(held_out):,} validation tokens{documents if is_indexed else ''}."],
    )


def _stream(ids: Any, boundary: int | None) -> TokenStream:
    """The first token of an indexed document is not scored, since nothing of that document comes before it."""
    if boundary is not None:
        return PretokenisedStream(ids, (), 0, boundary)
    starts = document_starts(ids)
    return TokenStream(ids, (), 0) if starts is None else TokenStream(ids, starts, 1)


def require_fixed_vocabulary(tokenizer: Tokenizer) -> None:
    if tokenizer.learns_vocabulary:
        raise ConfigError(
            "This data is tokenised already, so no tokenizer can learn its vocabulary from it. Give vocab_size=N, or "
            "the tokenizer that wrote it, as in tokenizer=huggingface tokenizer.source=openai-community/gpt2."
        )


def chunks_of(ids: Any) -> Iterator[Any]:
    if isinstance(ids, Shards):
        return ids.chunks(CHUNK)
    return (np.asarray(ids[first : first + CHUNK]) for first in range(0, len(ids), CHUNK))


def _check(ids: Any, vocab_size: int, boundary: int | None) -> bool:
    """Refuse an id beyond the vocabulary. Returns whether the boundary is among them."""
    has_boundary = False
    for chunk in chunks_of(ids):
        if (lowest := int(chunk.min())) < 0 or chunk.max() >= vocab_size:
            raise InputError(
                f"The data holds the id {lowest if lowest < 0 else int(chunk.max())}, and the vocabulary has the ids 0 "
                f"to {vocab_size - 1}. Check vocab_size or the tokenizer, and data.dtype."
            )
        has_boundary = has_boundary or (boundary is not None and boundary in chunk)
    return has_boundary
