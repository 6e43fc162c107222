"""Stored runs resume only on data with the fingerprint that they recorded, so these values must never change."""

import numpy as np
import pytest

import plugformer
from plugformer.identity.data import TextDigest, examples_digest, token_ids_digest, validation_examples_digest
from plugformer.registry.contracts.data import Example, Passage
from support.runs import write

FILE = {"path": "a.txt"}
SOURCES = {
    "text": (FILE, "3e1737a9fc76e7d7"),
    "csv": (FILE, "1ee44bbd04c2e378"),
    "tsv": (FILE, "6d8d63d20cd5c308"),
    "jsonl": (FILE, "ad88bb0097e2f4ca"),
    "json": (FILE, "18b19615b0496a1d"),
    "parquet": (FILE, "e296854002e4ca08"),
    "arrow": (FILE, "47e2a41a00fd04df"),
    "conll": (FILE, "e2f632be14c93e4a"),
    "tokens": (FILE, "2c4c2f0200e5b00f"),
    "images": (FILE, "039d24e75825fc65"),
    "pairs": ({"source": "a.txt", "target": "b.txt"}, "b3d3edf669f0d58c"),
    "mixture": ({"sources": {"a": FILE, "b": {"path": "b.txt", "weight": 3}}}, "f0f94a3961f65b44"),
}


@pytest.mark.parametrize("name", SOURCES)
def test_a_source_keeps_its_fingerprint(name, workplace):
    """Renaming a reader's class or one of its attributes would change it."""
    write("a.txt", "one\ntwo\n")
    write("b.txt", "eins\nzwei\n")
    options, expected = SOURCES[name]
    assert plugformer.component("data", name, **options).fingerprint()[:16] == expected


def test_examples_are_hashed_without_their_places():
    training, validation = [Example(("één", 1), "line 1")], [Example(("two", 0), "line 2")]
    assert examples_digest(training, validation)[:16] == "f6a29554693fe329"
    assert validation_examples_digest(validation) == "7b3cd906bf6507e9"
    assert validation_examples_digest([Example(("two", 0), "elsewhere")]) == "7b3cd906bf6507e9"


def test_a_texts_hash_covers_where_documents_start():
    def hashed(*passages):
        running = TextDigest()
        for passage in passages:
            running.add(passage)
        return running.value()

    assert hashed(Passage("ab", True)) == hashed(Passage("a", True), Passage("b")) == "aed7811fe4a90efc"
    assert hashed(Passage("a", True), Passage("b", True)) != "aed7811fe4a90efc"


def test_token_ids_are_hashed_whatever_their_dtype_and_chunks():
    ids = np.arange(10, dtype=np.uint16)
    assert token_ids_digest([ids]) == token_ids_digest(np.split(ids.astype(np.int64), 2)) == "10b4796eac59c7d8"
