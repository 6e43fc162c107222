from pathlib import Path

import pytest
import torch
from gensim.models import Word2Vec

import plugformer
from support.runs import TINY, result, reviews, table, write

RUN = (*TINY, "task=classify", "data=tsv", "data.path=reviews.tsv", "tokenizer=word", "embedding=word2vec", "out=run")


@pytest.fixture
def vectors(tmp_path):
    """Trained by gensim on the reviews' words, all but one."""
    table(tmp_path / "reviews.tsv", reviews())
    sentences = [[word for word in text.split() if word != "indeed"] for text, _ in reviews()]
    return Word2Vec(sentences, vector_size=16, min_count=1, workers=1, seed=0).wv


@pytest.mark.parametrize("form", [{"binary": False}, {"binary": True}, {"write_header": False}])
def test_frozen_vectors_stay_and_the_checkpoint_needs_no_file(cli, vectors, form):
    vectors.save_word2vec_format("vectors", **form)
    cli("train", *RUN, "embedding.path=vectors", "embedding.frozen=true", "train.steps=3")
    known = len(vectors)
    assert any(f"covers {known} of {known + 2} tokens" in note for note in result("run")["notes"])
    Path("vectors").unlink()
    model = plugformer.load("run")
    for word in vectors.index_to_key:
        assert torch.equal(
            model.embedding(torch.tensor([model.tokenizer.encode(word)]))[0, 0], torch.tensor(vectors[word])
        )


def test_vectors_of_another_width_are_projected_and_trained(cli, vectors):
    vectors.save_word2vec_format("vectors")
    keys = (*RUN, "embedding.path=vectors", "dim=32", "train.steps=3")
    assert "embedding.width=16" in cli("train", *keys, status=2).err
    cli("train", *keys, "embedding.width=16")
    model = plugformer.load("run")
    row = model.embedding.tokens.weight[model.tokenizer.encode("good")[0]]
    assert 0 < (row - torch.tensor(vectors["good"])).abs().max() < 0.02


def test_without_a_tokenizer_ids_follow_the_file(vectors, tmp_path):
    vectors.save_word2vec_format(tmp_path / "vectors.bin", binary=True)
    model = plugformer.build(*TINY[:3], "vocab_size=5", "embedding=word2vec", f"embedding.path={tmp_path}/vectors.bin")
    assert torch.equal(model.embedding.table(), torch.tensor(vectors.vectors[:5]))


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (None, "cannot be read"),
        ("", "not a Word2Vec file"),
        ("3 16\nword 1\n", "not a Word2Vec file"),
        ("just prose here\n", "not a Word2Vec file"),
    ],
)
def test_a_bad_file_is_named(cli, vectors, contents, message):
    if contents is not None:
        write("vectors", contents)
    assert message in cli("train", *RUN, "embedding.path=vectors", status=2).err
    assert not Path("run/run.json").exists()
