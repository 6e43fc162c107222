"""Validation text stays out of training, within a source and across a mixture."""

import random
import tracemalloc
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

import plugformer
from plugformer.data.corpora import overlap, repeats, shingles, text_corpus
from plugformer.data.corpora.omission import TokensWithout, text_without
from plugformer.registry.contracts.data import Passage, TextData
from plugformer.registry.errors import InputError
from support.runs import job, json_lines, prose, reviews, table, trained, write

pytestmark = pytest.mark.usefixtures("workplace")
DOCUMENTS = [prose(size, seed) for seed, size in enumerate(random.Random(0).choices([12, 40, 300], k=50))]
IDS = np.random.default_rng(0).integers(1, 1000, 20_000).astype("u2")
TOKENS = ("data=tokens", "vocab_size=1000")


@pytest.fixture(params=["small", "large", "huge"])
def any_size(request, monkeypatch):
    """A large corpus is sampled, cached and read in many blocks. Here the limits are scaled down to make one."""
    if request.param == "huge":
        monkeypatch.setattr(overlap, "SPARSE_ABOVE", 1000)
    if request.param != "small":
        for module in (overlap, text_corpus):
            monkeypatch.setattr(module, "CACHED_ABOVE", 1000)
        monkeypatch.setattr(shingles, "BLOCK", 3000)
        monkeypatch.setattr(shingles, "PIECE", 700)
    return request.param


def jsonl(name, texts):
    return json_lines(name, [{"text": text} for text in texts])


def texts_of(task):
    """The training and the validation documents, or the one stream of each."""
    sides = []
    for stream in (task.corpus.training, task.corpus.held_out):
        ids = stream.ids[: len(stream)].tolist()
        edges = [index for index, token in enumerate(ids) if token == task.corpus.boundary] or [-1, len(ids)]
        sides.append([task.tokenizer.decode(ids[start + 1 : stop]) for start, stop in pairwise(edges)])
    return sides


def longest_run_in(text, other):
    """The most consecutive words of `text` that are also in `other`."""
    words, longest, start = text.split(), 0, 0
    for stop in range(1, len(words) + 1):
        while " ".join(words[start:stop]) not in other:
            start += 1
        longest = max(longest, stop - start)
    return longest


@pytest.mark.parametrize("order", ["again", "adjacent", "shuffled"])
def test_copies_of_a_validation_document_are_not_trained_on(order, any_size):
    rows = sorted(DOCUMENTS * 2, key=DOCUMENTS.index)[1:] if order == "adjacent" else DOCUMENTS * 2
    rows = [*rows, DOCUMENTS[0]][:100] if order != "shuffled" else random.Random(1).sample(rows, 100)
    prepared = job("data=jsonl", f"data.path={jsonl('rows.jsonl', rows)}")
    assert texts_of(prepared.task) == [[row for row in rows[:90] if row not in rows[90:]], rows[90:]]
    assert any("repeat the validation data, and are left out" in note for note in prepared.notes)


@pytest.mark.parametrize("form", ["jsonl", "text"])
def test_a_template_that_every_document_has_is_trained_on_and_hides_no_copy(form, any_size):
    template = prose(60, seed=-1, vocabulary="below is an instruction that describes task write response")
    rows = [f"{template} {prose(110, seed)}" for seed in range(100, 160)]
    training, held_out = [*rows[:20], rows[50], *rows[20:40]], rows[40:]
    for name, texts in (("a", training), ("b", held_out)):
        jsonl(f"{name}.jsonl", texts) if form == "jsonl" else write(f"{name}.text", "\n".join(texts))
    kept = texts_of(job(f"data={form}", f"data.path=a.{form}", f"data.validation_path=b.{form}").task)[0]
    assert sum(row in " ".join(kept) for row in rows[:40]) >= (40 if form == "jsonl" else 38)  # but for its neighbours
    assert longest_run_in(rows[50].removeprefix(template), " ".join(kept)) < 12


def test_documents_that_come_twice_score_as_the_clean_split_does():
    jsonl("twice.jsonl", DOCUMENTS * 2), jsonl("a.jsonl", DOCUMENTS[:40] * 2), jsonl("b.jsonl", DOCUMENTS[40:])
    clean = trained("data=jsonl", "data.path=a.jsonl", "data.validation_path=b.jsonl").metrics
    assert trained("data=jsonl", "data.path=twice.jsonl").metrics == clean


@pytest.mark.parametrize("rewrap", [False, True])
def test_a_quoted_passage_is_cut_out_of_a_stream(rewrap, any_size):
    before, after, held_out = "né 🙂 " * 3 + prose(3000, 1), prose(3000, 2), prose(3000, 3)
    quoted = held_out[4000:4600].replace(" ", "\n  " if rewrap else " ")
    write("a.txt", f"{before}<{quoted}>{after}"), write("b.txt", held_out)
    (training,), validation = texts_of(job("data=text", "data.path=a.txt", "data.validation_path=b.txt").task)
    assert validation == [held_out]
    if any_size == "small":
        assert "".join(training.split()) == "".join(f"{before}<>{after}".split())
    else:  # it cuts as far as the nearest sampled shingles
        assert "<" not in training or ">" not in training or training.index(">") - training.index("<") < 3
        assert training.startswith(before[:-400]) and training.endswith(after[400:])
        assert longest_run_in(held_out[4000:4600], " ".join(training.split())) < 8


@pytest.mark.parametrize(
    "keys",
    [
        "data=text data.path=a.txt data.validation_path=a.txt",
        "data=text data.path=a.txt data.validation_path=copy.txt task=mlm",
        "data=text data.path=sentence.txt",
        "data=jsonl data.path=a.jsonl data.validation_path=a.jsonl",
        "data=jsonl data.path=words.jsonl data.validation_path=words.jsonl",
        "data=tokens vocab_size=1000 data.path=a.bin data.validation_path=a.bin",
        "data=mixture data.sources.a.path=a.txt data.sources.b.path=text.txt data.sources.b.validation_path=copy.txt",
        "task=classify data=tsv data.path=a.tsv data.validation_path=a.tsv",
    ],
)
def test_training_data_that_is_all_held_out_is_refused_unless_that_is_meant(keys, any_size):
    write("a.txt", prose(2000)), write("copy.txt", prose(2000)), write("sentence.txt", "the cat sat. " * 900)
    jsonl("a.jsonl", DOCUMENTS), jsonl("words.jsonl", [f"w{n}" for n in range(400)]), table("a.tsv", reviews())
    IDS.tofile("a.bin")
    with pytest.raises(InputError, match="allow_overlap=true"):
        job(*keys.split())
    assert any("allow_overlap=true" in note for note in job(*keys.split(), "allow_overlap=true").notes)


def test_allow_overlap_trains_on_every_document(any_size):
    keys = ("data=jsonl", f"data.path={jsonl('rows.jsonl', DOCUMENTS * 2)}")
    assert len(texts_of(job(*keys).task)[0]) == 80  # and its tokens must not be served from the cache below
    assert texts_of(job(*keys, "allow_overlap=true").task)[0] == (DOCUMENTS * 2)[:90]


def test_a_few_short_repeats_change_nothing():
    stock = "All rights are reserved by the author and by the publisher of this work."
    rows = [row for seed in range(50) for row in (f"{prose(400, seed)} {stock}", "CHAPTER")]
    prepared = job("data=jsonl", f"data.path={jsonl('rows.jsonl', rows)}")
    assert texts_of(prepared.task) == [rows[:90], rows[90:]]
    assert not any("are left out" in note for note in (*prepared.notes, *job().notes))


def test_short_documents_count_where_they_are_much_of_the_validation_data(any_size):
    rows = [f"{a}+{b}={a + b}" for a in range(30) for b in range(30)] * 2
    training, held_out = texts_of(job("data=jsonl", f"data.path={jsonl('sums.jsonl', rows)}").task)
    assert (training, held_out) == (rows[:720] * 2, rows[720:900])


def test_one_sources_validation_text_is_not_in_anothers_training(any_size):
    jsonl("a.jsonl", DOCUMENTS), jsonl("b.jsonl", [*DOCUMENTS[40:], *(prose(50, -n) + "." for n in range(99, 109))])
    parts = job("data=mixture", "data.sources.a.path=a.jsonl", "data.sources.b.path=b.jsonl").task.parts
    assert texts_of(parts["a"][0]) == [DOCUMENTS[:45], DOCUMENTS[45:]]
    assert texts_of(parts["b"][0])[0] == [*DOCUMENTS[40:45], *(prose(50, -n) + "." for n in range(99, 107))]


@pytest.mark.parametrize("held_as", ["text", "tokens"])
def test_text_and_token_files_are_compared_through_the_tokenizer(held_as):
    shared = prose(100, 1).upper()
    text, other = prose(900, 2) + shared, shared + prose(1900, 3)
    text, other = (text, other) if held_as == "text" else (other, text)
    write("a.txt", text), np.save("b.npy", np.array(list(other.encode()), "u2"))
    keys = ("data=mixture", "data.sources.a.path=a.txt", "data.sources.b.path=b.npy", "tokenizer=byte")
    sides = [
        texts_of(task)
        for task, _ in job(*keys, "data.sources.a.validation=0.2", "data.sources.b.validation=0.2").task.parts.values()
    ]
    assert sum(shared in held_out[0] for _, held_out in sides) == 1
    assert all(training[0] == training[0].lower() for training, _ in sides)


def test_a_conversation_that_another_source_holds_out_is_not_trained_on():
    rows = [{"prompt": prose(9, n), "completion": f"reply {n}"} for n in range(40)]
    json_lines("a.jsonl", rows[:10]), json_lines("held.jsonl", rows[10:15]), json_lines("b.jsonl", rows[10:35])
    json_lines("rest.jsonl", rows[35:])
    sources = "a.path=a.jsonl a.validation_path=held.jsonl b.path=b.jsonl b.validation_path=rest.jsonl"
    prepared = job("task=chat", "tokenizer=byte", "data=mixture", *(f"data.sources.{key}" for key in sources.split()))
    assert [task.rows_in_training_data() for task, _ in prepared.task.parts.values()] == [10, 20]


def test_held_out_tokens_are_cut_out_of_a_token_file(any_size):
    np.concatenate([IDS[:5000], IDS[18_500:19_500], IDS[5000:18_000]]).tofile("a.bin"), IDS[18_000:].tofile("b.bin")
    task = job(*TOKENS, "data.path=a.bin", "data.validation_path=b.bin").task
    ids = task.corpus.training.ids[:]
    spare = 0 if any_size == "small" else 400
    assert 18_000 - 2 * spare <= len(ids) <= 18_000
    assert (ids[: 5000 - spare] == IDS[: 5000 - spare]).all() and (
        ids[spare - 13_000 :] == IDS[5000 + spare : 18_000]
    ).all()
    rows = task.batch(0, 0, 300)["inputs"].numpy().astype("u2")
    assert all(row.tobytes() in ids.astype("u2").tobytes() for row in rows)


def test_documents_in_a_token_file_are_left_out_whole(any_size):
    documents = [
        [*ids.tolist(), 0] for ids in np.split(IDS[:9000], sorted(random.Random(0).sample(range(0, 9000, 20), 99)))
    ]
    for name, chosen in (("a.npy", documents), ("b.npy", documents[5::10])):
        np.save(name, np.concatenate([[0], *chosen]).astype("u2"))
    corpus = job(*TOKENS, "data.path=a.npy", "data.validation_path=b.npy", "data.boundary=0").task.corpus
    kept = [token for index, ids in enumerate(documents) if index % 10 != 5 for token in ids]
    assert corpus.training.ids[:].tolist() == [0, *kept]


def test_a_plugins_source_is_guarded_too(registry):
    class Leaky(TextData):
        def texts(self):
            return f"{prose(500, 1)}<{prose(100, 2)}>", prose(100, 2)

    plugformer.register("data", "leaky", Leaky)
    assert texts_of(job("data=leaky").task)[0] == [f"{prose(500, 1)}<>"]


@pytest.mark.parametrize("seed", range(20))
def test_what_remains_is_all_that_is_outside_the_spans(seed):
    draw = random.Random(seed)
    spans = np.array(sorted(draw.sample(range(101), 8))).reshape(-1, 2)
    kept = [n for n in range(100) if not any(start <= n < stop for start, stop in spans)]
    rest = TokensWithout(np.arange(100), spans)
    assert rest[np.arange(len(rest))].tolist() == kept
    for _ in range(20):
        part = slice(draw.randint(-100, 100), draw.randint(-100, 100))
        assert rest[part].tolist() == kept[part]
    text, cuts = "".join(chr(0x4E00 + n) for n in range(100)), [0, *sorted(draw.sample(range(1, 100), 9)), 100]
    pieces = text_without([Passage(text[start:stop], True) for start, stop in pairwise(cuts)], spans)
    expected = ("".join(text[n] for n in kept if start <= n < stop) for start, stop in pairwise(cuts))
    assert list(pieces) == [Passage(piece, True) for piece in expected if piece]


@pytest.mark.parametrize("any_size", ["large"], indirect=True)
def test_a_large_corpus_is_searched_once_and_a_damaged_entry_again(any_size, monkeypatch):
    keys, searches = ("data=jsonl", f"data.path={jsonl('rows.jsonl', DOCUMENTS * 2)}"), []
    search = overlap.TextGuard._search
    monkeypatch.setattr(overlap.TextGuard, "_search", lambda *given: searches.append(1) or search(*given))
    first, second = job(*keys), job(*keys, "tokenizer=byte")
    assert len(searches) == 1 and first.exposure == second.exposure and texts_of(first.task) == texts_of(second.task)
    (entry,) = Path("cache").rglob("overlap.npz")
    entry.write_bytes(entry.read_bytes()[:100])
    assert texts_of(job(*keys).task) == texts_of(first.task) and len(searches) == 2


def test_memory_does_not_grow_with_the_corpus(monkeypatch):
    monkeypatch.setattr(repeats, "MOST_SHINGLES", 10_000)

    def peak(chunks):
        def blocks(seed):
            draw = np.random.default_rng(seed)
            return lambda: shingles.token_blocks(
                (draw.integers(999, size=2**17) for _ in range(chunks)), None, "uint16"
            )

        tracemalloc.start()
        found = repeats.ValidationIndex([blocks(0)], "uint16", shingles.SAMPLED).repeats_in(blocks(1))
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert (found.count, found.size) == (0, chunks * 2**17)
        return size

    assert peak(80) < 1.2 * peak(20)
