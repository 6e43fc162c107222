import json
import random
import tracemalloc
from itertools import pairwise

import numpy as np
import pytest

import plugformer
from plugformer.data.corpora import text_corpus
from plugformer.data.readers import text
from support.runs import write

WORDS = ["the", "naïve", "cat's", "🙂", "sat,", "on\n", "a\n\n", "mat.", " ", "1984"]
PROSE = " ".join(random.Random(0).choices(WORDS, k=3000))


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PLUGFORMER_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def large(monkeypatch):
    """Scales the limits down, so that a few kilobytes are a large corpus."""
    monkeypatch.setattr(text_corpus, "CACHED_ABOVE", 1000)
    monkeypatch.setattr(text, "PASSAGE", 500)


def tokenise(name, tokenizer="char", **options):
    made = plugformer.component("tokenizer", tokenizer)
    return text_corpus.tokenise(plugformer.component("data", name, **options), made), made


def documents(stream, tokenizer):
    ids = stream.ids.tolist()
    edges = [index for index, token in enumerate(ids) if token == tokenizer.special("eos")]
    assert (edges[0], edges[-1]) == (0, len(ids) - 1)
    return [tokenizer.decode(ids[start + 1 : stop]) for start, stop in pairwise(edges)]


@pytest.mark.parametrize("name", ["char", "byte", "bpe", "word"])
def test_passages_and_the_cache_change_no_token(name, large):
    path = write("book.txt", "\ufeff" + PROSE.replace("\n", "\r\n"))
    cut = int(len(PROSE) * 0.9)
    for _ in range(2):
        found, tokenizer = tokenise("text", name, path=path)
        assert isinstance(found.training.ids, np.memmap)
        assert found.training.ids.tolist() == tokenizer.encode(PROSE[:cut])
        assert found.held_out.ids.tolist() == tokenizer.encode(PROSE[cut:])
        assert found.held_out_bytes == len(PROSE[cut:].encode())


def test_the_cache_is_keyed_by_content_and_mends_itself(large, monkeypatch, tmp_path):
    first, _ = tokenise("text", path=write("book.txt", PROSE))
    expected = first.training.ids.tolist()
    with monkeypatch.context() as patch:
        patch.setattr(text_corpus, "_encode", lambda *_: pytest.fail("it was tokenised again"))
        assert tokenise("text", path=write("moved.txt", PROSE))[0].training.ids.tolist() == expected
    del first
    next(tmp_path.glob("cache/tokens/*/training")).write_bytes(b"cut short")
    assert tokenise("text", path="book.txt")[0].training.ids.tolist() == expected
    changed, tokenizer = tokenise("text", path=write("book.txt", "Z" + PROSE[1:]))
    assert tokenizer.decode(changed.training.ids[:1].tolist()) == "Z"
    assert len(tokenise("text", path="book.txt", validation=0.5)[0].training) == len(PROSE) // 2


def test_a_small_corpus_leaves_no_cache(tmp_path):
    assert len(tokenise("text", path=write("book.txt", PROSE))[0].training) == int(len(PROSE) * 0.9)
    assert not (tmp_path / "cache").exists()


def test_a_sampled_fit_keeps_the_whole_alphabet(large, monkeypatch):
    monkeypatch.setattr(text_corpus, "MAX_FITTED_CHARACTERS", 2000)
    found, tokenizer = tokenise("text", path=write("book.txt", PROSE[:700] + "§" + PROSE[700:]))
    assert "§" in tokenizer.decode(found.training.ids.tolist())
    assert any("one training passage in" in note for note in found.notes)


def test_memory_does_not_grow_with_the_corpus(monkeypatch):
    monkeypatch.setattr(text_corpus, "CACHED_ABOVE", 1000)
    monkeypatch.setattr(text, "PASSAGE", 20_000)

    def peak(copies):
        write("book.txt", PROSE * copies)
        tracemalloc.start()
        tokenise("text", "byte", path="book.txt")
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    assert peak(100) < 1.5 * peak(10)


def test_documents_are_packed_between_end_of_text_tokens():
    texts = [f"document {n}\nand its second line" for n in range(10)]
    for number, document in enumerate(texts):
        write(f"folder/{number}.txt", document)
    write("folder/.DS_Store", "hidden")
    sources = [
        ("text", {"path": "folder"}),
        ("text", {"path": write("paragraphs.txt", "\n\n \n".join(texts) + "\n"), "documents": "paragraph"}),
        ("jsonl", {"path": write("rows.jsonl", "".join(json.dumps({"text": t, "id": 1}) + "\n" for t in texts))}),
        ("csv", {"path": write("rows.csv", "text\n" + "".join(f'"{t}"\n' for t in texts))}),
    ]
    for name, options in sources:
        found, tokenizer = tokenise(name, **options)
        assert (documents(found.training, tokenizer), documents(found.held_out, tokenizer)) == (texts[:9], texts[9:])
    found, tokenizer = tokenise("text", path="paragraphs.txt", documents="line", validation=1.0)
    assert documents(found.held_out, tokenizer) == "\n".join(texts).split("\n")
