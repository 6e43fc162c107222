"""Fingerprints of data, token caches and benchmarks. Stored runs and caches hold them, so they must not change.

A tokenizer's own hash is `tokens_digest` in `hashing.py`. A source that defines no fingerprint gets its contract's.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from plugformer.identity.code import RESULTS_VERSION
from plugformer.identity.hashing import digest
from plugformer.identity.parts import Identity, entry_of
from plugformer.registry.contents import source_digest
from plugformer.registry.contracts.data import Data, Example, Mixture, Passage
from plugformer.registry.contracts.tokenizer import Tokenizer
from plugformer.registry.discovery import installed
from plugformer.registry.watching import is_library

DOCUMENT_START = b"\xfe"
"""UTF-8 never holds this byte, so no text can be mistaken for the start of a document."""


def files_digest(files: Iterable[tuple[Path, Path]], settings: tuple[object, ...]) -> str:
    """A hash of a reader's settings, and of each file's name and contents. `files` holds (name, path) pairs."""
    running = hashlib.sha256(repr(settings).encode())
    for name, path in files:
        with path.open("rb") as file:
            running.update(bytes(name) + hashlib.file_digest(file, "sha256").digest())
    return running.hexdigest()


def extended_digest(fingerprint: str, findings: Mapping[str, object]) -> str:
    """A fingerprint with what else decides the data, such as the images that a table names. With none, it stays."""
    return _sha256(repr((fingerprint, sorted(findings.items())))) if findings else fingerprint


def mixture_digest(mixture: Mixture) -> str | None:
    """A hash of each source's name, fingerprint and share. None if a source has no fingerprint."""
    sources = [(name, data.fingerprint(), share) for name, (data, share) in mixture.parts().items()]
    if not all(fingerprint for _, fingerprint, _ in sources):
        return None
    return _sha256(repr(sources))


def examples_digest(training: Sequence[Example], validation: Sequence[Example]) -> str:
    """A hash of the values in both splits, whichever file and line they came from."""
    return _sha256(ascii([_values(training), _values(validation)]))


def validation_examples_digest(validation: Sequence[Example]) -> str:
    """Equal for runs that validate on the same examples, whatever they train on."""
    return _sha256(ascii(_values(validation)))[:16]


class TextDigest:
    """A running hash of a split's text and of where its documents start. It is the same under every tokenizer."""

    def __init__(self) -> None:
        self._running = hashlib.sha256()

    def add(self, passage: Passage) -> None:
        if passage.opens:
            self._running.update(DOCUMENT_START)
        self._running.update(passage.text.encode())

    def value(self) -> str:
        return self._running.hexdigest()[:16]


def token_ids_digest(chunks: Iterable[Any]) -> str:
    """A hash of token ids, given as NumPy arrays. It depends on neither their dtype nor where the chunks are cut."""
    running = hashlib.sha256()
    for chunk in chunks:
        running.update(chunk.astype("<u4").data)
    return running.hexdigest()[:16]


def token_cache_key(cache_format: int, data: Data, tokenizer: Tokenizer, framing: tuple[bool, ...]) -> str:
    """The name of the folder in which a tokenised corpus is cached.

    It covers the `Identity` of the tokenizer and the reader, so that an edit to either is never served stale tokens.
    """
    # A restored tokenizer is its state, whatever has become of the files that it was made from.
    state = json.dumps([tokenizer.state(), tokenizer.reserved]) if tokenizer.restored else None
    options = {} if tokenizer.restored or tokenizer.choice is None else tokenizer.choice.options
    reader, its_entry = entry_of("data", type(data), installed()), entry_of("tokenizer", type(tokenizer), installed())
    identity = Identity.of([(reader, {}), (its_entry, options)])
    parts = (cache_format, RESULTS_VERSION, identity, data.fingerprint(), tokenizer.choice, state, framing)
    return _sha256(repr((*parts, tokenizer.trained_opening, tokenizer.closes_documents)))[:32]


def benchmark_digests(tasks: dict[str, Any], groups: dict[str, Any]) -> dict[str, str]:
    """For each task and group of lm-evaluation-harness, a hash of its prompts, documents and expected answers.

    A task has its requests only once it has been run.
    """
    hashes = {
        name: digest([(request.args, request.doc, task.doc_to_target(request.doc)) for request in task.instances])
        for name, task in tasks.items()
    }
    for name, group in groups.items():
        hashes[name] = digest([hashes[task.task_name] for task in group.get_all_tasks()])
    return hashes


def scoring_digest(tasks: dict[str, Any]) -> str:
    """A hash of how those tasks turn answers into scores. A user's function counts by the code of its whole file."""

    def described(thing: object) -> str:
        file = getattr(getattr(thing, "__code__", None), "co_filename", "")
        source = source_digest(Path(file).read_bytes()) if Path(file).is_file() and not is_library(file) else ""
        return f"{getattr(thing, '__qualname__', type(thing).__name__)} {source}"

    keys = ("process_results", "metric_list", "filter_list")
    configs = {name: [task.get_config(key) for key in keys] for name, task in tasks.items()}
    return digest(json.dumps(configs, sort_keys=True, default=described))


def _values(examples: Sequence[Example]) -> list[tuple[Any, ...]]:
    return [example.values for example in examples]


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
