"""A model is not validated on what it, or any run before it, was trained on."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import plugformer
from plugformer.composition.config import configure
from plugformer.data.corpora import overlap
from plugformer.identity import sketch
from plugformer.registry.errors import ConfigError
from plugformer.training.eval_job import scoring_job
from support.runs import json_lines, prose, table, trained, write

pytestmark = pytest.mark.usefixtures("workplace")
BOOK = ("data=text", "data.path=book.txt", "tokenizer=byte")
DATA = {
    "text": BOOK,
    "mlm": (*BOOK, "task=mlm"),
    "short documents": ("data=text", "data.path=sums.txt", "data.documents=line"),
    "jsonl": ("data=jsonl", "data.path=rows.jsonl"),
    "tokens": ("data=tokens", "data.path=ids.npy", "vocab_size=500"),
    "classify": ("task=classify", "data=tsv", "data.path=labels.tsv", "train.length=64"),
    "seq2seq": ("task=seq2seq", "data=tsv", "data.path=labels.tsv", "train.length=64", "max_new_tokens=1"),
    "chat": ("task=chat", "data=jsonl", "data.path=chat.jsonl", "tokenizer=byte", "train.length=96"),
}
SENTENCES = [prose(8, seed) for seed in range(60)]


@pytest.fixture(autouse=True)
def files(workplace):
    write("book.txt", prose(1500)), write("other.txt", prose(1500, 1))
    write("sums.txt", "".join(f"{a}+{b}={a + b}\n" for a in range(15) for b in range(15)))
    json_lines("rows.jsonl", [{"text": prose(30, seed)} for seed in range(40)])
    json_lines("chat.jsonl", [{"prompt": text, "completion": "yes"} for text in SENTENCES])
    table("labels.tsv", [(text, "ab"[n % 2]) for n, text in enumerate(SENTENCES)])
    np.save("ids.npy", np.random.default_rng(0).integers(500, size=3000))


def scoring_notes(*overrides, file=None):
    return "\n".join(scoring_job(configure([*overrides, "device=cpu"]), file)[1])


def refusal(share=r"\d+"):
    return pytest.raises(ConfigError, match=f"was trained on about {share}% of the data that is scored")


def forget_sketches(run):
    """As in a checkpoint of the first release."""
    path = Path(run, "checkpoint", "plugformer.json")
    path.write_text(json.dumps({k: v for k, v in json.loads(path.read_text()).items() if k != "trained_on"}))


@pytest.mark.covering
@pytest.mark.parametrize("has_sketches", [True, False])
@pytest.mark.parametrize("form", DATA)
def test_a_larger_validation_share_is_refused(form, has_sketches):
    trained(*DATA[form], "train.steps=1", "out=run")
    if not has_sketches:
        forget_sketches("run")
    with refusal("(7[89]|8[01])"):  # of the half that would be scored, a fifth was held out
        trained("pretrained=run", "data.validation=0.5", "train.length=96")
    with refusal():
        scoring_notes("pretrained=run", "data.validation=0.5")
    assert "trained on" not in scoring_notes("pretrained=run") + scoring_notes("pretrained=run", "data.validation=0.05")
    assert "Warning: run was trained on" in scoring_notes("pretrained=run", "data.validation=0.5", "allow_overlap=true")


def test_every_run_of_a_chain_counts_even_once_it_is_gone():
    trained(*BOOK, "out=first")
    trained("pretrained=first", "data.path=other.txt", "out=second")
    trained("pretrained=second", "data.path=text.txt", "out=third")
    plugformer.save(plugformer.load("third"), "copy")
    for run in ("first", "second", "third"):
        shutil.rmtree(run)
    Path("book.txt").rename("renamed.txt")
    trained("pretrained=copy", "data=text", "data.path=renamed.txt")
    with refusal():
        trained("pretrained=copy", "data=text", "data.path=renamed.txt", "data.validation=0.5")
    with refusal(100):
        trained(
            "pretrained=copy",
            "data=text",
            "data.path=text.txt",
            f"data.validation_path={write('part.txt', prose(500))}",
        )


def test_what_a_later_run_trained_on_is_no_longer_held_out():
    trained(*BOOK, "data.validation=0.5", "out=first")
    trained("pretrained=first", "data.validation=0.1", "out=second")
    assert "trained on" not in scoring_notes("pretrained=first")
    with refusal():
        scoring_notes("pretrained=second", "data.validation=0.5")


def test_a_source_of_a_mixture_is_checked_by_itself():
    trained(*BOOK, "out=run")
    sources = ("new.path=other.txt", "old.path=book.txt", "old.validation=0.3", "old.weight=0.01")
    with pytest.raises(ConfigError, match="scored as old"):
        trained("pretrained=run", "data=mixture", *(f"data.sources.{key}" for key in sources))


def test_text_is_known_again_as_tokens():
    trained(*BOOK, "out=run")
    np.save("book.npy", np.array(list(prose(1500).encode())))
    with refusal():
        trained("pretrained=run", "data=tokens", "data.path=book.npy", "data.validation=0.5")


def test_eval_scores_the_training_file_when_it_is_named_but_no_other_that_holds_its_text():
    trained(*BOOK, "out=run")
    assert "Warning: run was trained on about 90%" in scoring_notes("pretrained=run", file="./book.txt")
    with pytest.raises(ConfigError, match="trained on about 90%"):  # this might be taken for the validation split
        scoring_notes("pretrained=run", "data.path=./book.txt")
    with refusal(r"[23]\d"):
        scoring_notes("pretrained=run", f"data.path={write('test.txt', prose(300) + prose(900, 2))}")
    quoting = write("quoting.txt", prose(30) + prose(2000, 2))
    assert "Warning" not in scoring_notes("pretrained=run", f"data.path={quoting}")


def test_eval_refuses_a_split_that_moved_into_the_training_text():
    trained(*BOOK, "out=run")
    write("book.txt", prose(1000))
    with refusal(100):
        scoring_notes("pretrained=run")


def test_a_run_that_allowed_overlap_is_scored_again_but_not_continued():
    run = trained(*BOOK, "data.validation_path=book.txt", "allow_overlap=true", "out=run")
    assert plugformer.evaluate("pretrained=run", "device=cpu")["val_loss"] == pytest.approx(run.metrics["val_loss"])
    with refusal(100):
        trained("pretrained=run", "data.path=other.txt", "data.validation_path=book.txt")


def test_a_run_whose_copies_were_left_out_is_continued():
    json_lines("twice.jsonl", [{"text": prose(30, seed % 40)} for seed in range(80)])
    trained("data=jsonl", "data.path=twice.jsonl", "out=run")
    trained("pretrained=run", "out=next")
    assert "trained on" not in scoring_notes("pretrained=next")


def test_a_short_excerpt_of_a_large_corpus_is_found_in_the_corpus_itself(monkeypatch):
    monkeypatch.setattr(overlap, "CACHED_ABOVE", 1000)
    corpus = prose(100_000)
    write("book.txt", corpus), write("part.txt", corpus[5000:5090]), write("new.txt", prose(22, 5))
    trained(*BOOK, "data.validation=0.001", "out=run")
    assert Path("run/checkpoint/plugformer.json").stat().st_size < 180_000
    assert "trained on" not in scoring_notes("pretrained=run", "data.path=new.txt")
    with refusal(100):
        scoring_notes("pretrained=run", "data.path=part.txt")
    Path("book.txt").unlink()
    with refusal(100):  # from the cache
        scoring_notes("pretrained=run", "data.path=part.txt")
    assert "could not be fully compared" in scoring_notes("pretrained=run", f"data.path={write('x.txt', prose(22, 6))}")


@pytest.mark.parametrize("share", [0.0, 0.04, 0.1, 0.8])
def test_sketches_estimate_the_share_and_only_a_large_one_is_many(share):
    hashes = np.random.default_rng(0).integers(2**64, size=500_000, dtype=np.uint64)
    count = round(share * 100_000)
    runs = [hashes[100_000 - count : 300_000], hashes[300_000:]]
    kept = sketch.bounded(sketch.Sketch.of("text", run) for run in runs)
    found = sketch.shared(sketch.Sketch.of("text", hashes[:100_000]), kept)
    assert sum(len(its.hashes) for its in kept) == sketch.SIZE
    assert found.share == pytest.approx(share, abs=4 * (share * (1 - share) / found.sampled) ** 0.5)
    assert found.is_many == (share > 0.05)
