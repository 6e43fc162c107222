import json
import re
from collections import Counter
from itertools import combinations
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import spearmanr

import plugformer
from plugformer.registry.contracts.parts import IGNORED
from plugformer.tasks.labels import class_labels
from plugformer.tasks.seq2seq import bleu_and_rouge
from support.runs import job, result, reviews, table, write

SMALL = ("dim=32", "depth=1", "heads=2", "optimizer=muon", "out=run")
NAMES = ["Ada Lovelace", "Kurt", "Emmy Noether", "Zoë"]
NUMBERS = {"one": "eins", "two": "zwei", "five": "fünf"}


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table("reviews.tsv", reviews())


def tagged(path="people.conll"):
    sentences = []
    for number in range(40):
        name = NAMES[number % 4].split()
        words = ["we", "met"][: number % 3] + name + ["at", "noon"]
        tags = ["O"] * (number % 3) + ["B-person", "I-person"][: len(name)] + ["O", "O"]
        sentences.append("".join(f"{word}\t{tag}\n" for word, tag in zip(words, tags, strict=True)))
    return write(path, "\n".join(sentences))


def scored(cli, *arguments):
    return json.loads(cli("eval", "pretrained=run", *arguments, "--json").out)


def test_every_epoch_shows_every_example_in_a_new_order():
    table("rows.tsv", [(f"{n} " + "x" * (n % 17), n % 2) for n in range(110)])
    task = job("task=classify", "data=tsv", "data.path=rows.tsv").task

    def epoch(number, seed=0):
        batches = [task.batch(seed, 13 * number + step, 8) for step in range(13)]
        return [tuple(row[real].tolist()) for b in batches for row, real in zip(b["inputs"], b["mask"], strict=True)]

    assert len(set(epoch(0))) == 99 and set(epoch(1)) == set(epoch(0))
    assert max(Counter(epoch(0)).values()) == 2
    assert epoch(0) == epoch(0) != epoch(1) != epoch(1, seed=1)


def test_truncation_is_counted():
    long = sum(len(text) > 30 for text, _ in reviews())
    notes = job("task=classify", "data=tsv", "data.path=reviews.tsv", "train.length=30").notes
    assert any(note.startswith(f"Truncated {long} of 48 examples") for note in notes)


@pytest.mark.parametrize("architecture", ["encoder_only", "decoder_only"])
def test_classification(cli, architecture):
    keys = ("task=classify", "data=tsv", "data.path=reviews.tsv", "tokenizer=bpe", f"architecture={architecture}")
    cli("train", *SMALL, *keys, "train.steps=30")
    assert result("run")["metrics"]["accuracy"] == 1
    flipped = [(text, "pos" if n < 6 else label) for n, (text, label) in enumerate(reviews(12))]
    assert scored(cli, "--input", table("flipped.csv", flipped, ","), "allow_overlap=true")["accuracy"] == 9 / 12
    assert cli("predict", "pretrained=run", "--prompt", "the film was bad").out.count("neg")
    other = table("other.tsv", [(text, {"pos": "yes", "neg": "no"}[label]) for text, label in reviews(60)[48:]])
    assert "was trained for ['neg', 'pos']" in cli("eval", "pretrained=run", "--input", other, status=2).err


def test_pairs_are_read_together_with_their_segments(cli):
    rows = [("premise", "hypothesis", "label")] + [
        (text, "yes" if n % 2 else "no", n % 2) for n, (text, _) in enumerate(reviews())
    ]
    keys = ("task=classify_pair", "data=tsv", f"data.path={table('pairs.tsv', rows)}", "tokenizer=word")
    task, seen = job(*keys, "embedding.segments=2").task, {}
    batch = task.batch(0, 0, 1)
    task.forward(lambda inputs, mask, **named: seen.update(named), batch)
    assert batch["inputs"][0, -2] == task.tokenizer.special("separator")
    assert seen["segments"][0].tolist() == [0] * (batch["inputs"].shape[1] - 1) + [1]
    cli("train", *SMALL, *keys, "train.steps=30")
    assert scored(cli)["accuracy"] == 1


@pytest.mark.parametrize(
    ("found", "stored", "names", "ids"),
    [
        (["10", "2", "2.0", 1], None, ["1", "2", "10"], [2, 1, 1, 0]),
        (["pos", "neg"], ["POS", "NEG"], ["POS", "NEG"], [0, 1]),
        (["1", "0"], ["bad", "good"], ["bad", "good"], [1, 0]),
        (["1", "0"], ["1", "0"], ["1", "0"], [0, 1]),
        (["1", "0"], ["cat", "dog", "eel"], ["0", "1"], [1, 0]),
    ],
)
def test_labels_meet_a_pretrained_heads(found, stored, names, ids):
    labels, numbers = class_labels(
        [(label, "here") for label in found], len(found), stored and {"head": {"labels": stored}}
    )
    assert (labels.names, numbers) == (names, ids)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([*reviews(), ("it was good", "Pos")], "rows.tsv, line 49: the label 'Pos' looks like 'pos'"),
        ([*reviews(), ("it was good", "pos.")], "rows.tsv, line 49: the label 'pos.' looks like 'pos'"),
        (
            [("dull", "n/a"), *((text, len(text) % 2) for text, _ in reviews())],
            "line 1: the label 'n/a' is not a number",
        ),
        ([(label, text) for text, label in reviews()], "hardly a column of classes"),
        ([(text, "pos") for text, _ in reviews()], "nothing to tell apart"),
    ],
)
def test_doubtful_labels_are_refused(rows, message):
    with pytest.raises(plugformer.InputError, match=re.escape(message)):
        job("task=classify", "data=tsv", f"data.path={table('rows.tsv', rows)}")


@pytest.mark.parametrize("tokenizer", ["char", "byte", "bpe", "word"])
@pytest.mark.parametrize("length", [3, 64])
def test_each_word_is_tagged_once_at_its_first_token(tokenizer, length):
    keys = ("task=tag", "data=conll", f"data.path={tagged()}", f"data.validation_path={tagged('again.conll')}")
    task = job(*keys, f"tokenizer={tokenizer}", f"train.length={length}", "allow_overlap=true").task
    found = []
    for index in range(task.training_size, len(task.lengths)):
        batch = task.collate(torch.tensor([index]))
        assert batch["inputs"].shape[1] <= length
        for token, target in zip(batch["inputs"][0].tolist(), batch["targets"][0].tolist(), strict=True):
            if target != IGNORED:
                found.append((task.tokenizer.decode([token]).strip()[0], task.labels.names[target]))
    assert found == [(line[0], line.split()[1]) for line in Path("people.conll").read_text().splitlines() if line]


def test_an_entity_counts_only_if_its_whole_span_is_right():
    """Tagging every capitalised word as a beginning finds the 20 one-word names, in 60 guesses."""
    keys = ("task=tag", "data=conll", f"data.path={tagged()}", f"data.validation_path={tagged('again.conll')}")
    task = job(*keys, "train.length=8", "allow_overlap=true").task
    capital = torch.tensor([character.isupper() for character in task.tokenizer.state()])

    def model(inputs, mask):
        guesses = torch.where(capital[inputs], task.labels.ids["B-person"], task.labels.ids["O"])
        return SimpleNamespace(logits=torch.nn.functional.one_hot(guesses, 3))

    model.device = "cpu"
    assert task.metrics(model, 0.0) == pytest.approx({"precision": 20 / 60, "recall": 20 / 40, "f1": 0.4})


def test_tagging(cli):
    both_splits = f"data.path={tagged()}", "data.validation_path=people.conll", "allow_overlap=true"
    cli("train", *SMALL, "task=tag", "data=conll", *both_splits, "tokenizer=bpe", "train.steps=40")
    assert scored(cli, "--input", "people.conll", "allow_overlap=true")["f1"] == 1
    assert "Emmy Noether" in cli("predict", "pretrained=run", "--prompt", "we met Emmy Noether at noon").out
    write("titled.conll", "My\tcorpus\n\n" + Path("people.conll").read_text())
    assert "titled.conll, line 1" in cli("eval", "pretrained=run", "--input", "titled.conll", status=2).err


def test_similarity(cli):
    rows = [(a, b, "4,5" if one == other else "0,5") for (a, one), (b, other) in combinations(reviews(16), 2)]
    keys = ("task=similarity", "data=csv", f"data.path={table('pairs.csv', rows, ';')}", "tokenizer=word")
    cli("train", *SMALL, *keys, "train.steps=40")
    model = plugformer.load("run")

    def vector(text):
        return model(torch.tensor([model.tokenizer.prepare(text).ids])).logits[0].detach()

    cosines = [float(torch.cosine_similarity(vector(a), vector(b), 0)) for a, b, _ in rows]
    expected = spearmanr(cosines, [float(score.replace(",", ".")) for _, _, score in rows])[0]
    assert scored(cli, "--input", "pairs.csv")["spearman"] == pytest.approx(expected, abs=0.01)
    assert expected > 0.6


@pytest.mark.parametrize(
    ("training", "held_out", "refused"),
    [("0 1 2 -1", "0 1", True), ("0 1", "0 1 -1", True), ("-1 0 1", "0 -1", False), ("-2 -1 0 1 2", "0 2", False)],
)
def test_unlabelled_rows_are_not_scored_as_a_class(training, held_out, refused):
    for name, labels in (("a.tsv", training), ("b.tsv", held_out)):
        table(name, [(f"{name} row {number}", label) for number, label in enumerate(labels.split())])
    keys = ("task=classify", "data=tsv", "data.path=a.tsv", "data.validation_path=b.tsv", "data.header=false")
    if refused:
        with pytest.raises(plugformer.InputError, match=r"line [34]: the label -1 seems to mean unlabelled"):
            job(*keys)
    assert "-1" in job(*keys, f"task.minus_one={refused}").task.labels.names


def test_bleu_of_short_references_counts_the_n_grams_that_they_have():
    """Three of four words match, and one of two bigrams."""
    assert bleu_and_rouge(["a b", "c"], ["a b", "c"])["bleu"] == pytest.approx(100)
    assert bleu_and_rouge(["a b", "c x"], ["a b", "c d"])["bleu"] == pytest.approx(100 * (3 / 4 * 1 / 2) ** 0.5)


@pytest.mark.parametrize("task", ["seq2seq", "chat"])
def test_targets_that_the_tokenizer_cannot_read_are_refused(cli, task):
    keys = (f"task={task}", "tokenizer=word", "data=tsv", "data.header=false", "data.columns=[0,1]")
    cli("train", *SMALL, *keys, f"data.path={table('a.tsv', reviews())}", "train.steps=1", "max_new_tokens=1")
    other = table("b.tsv", [("it was good", "sehr gut und schön")])
    assert "unknown token" in cli("eval", "pretrained=run", "--input", other, status=2).err


def test_bleu_and_rouge():
    """Five of six words match, and so do 3 of 5 bigrams, 2 of 4 trigrams and 1 of 3 four-grams."""
    for words in ("a b c d e f x", "кот пёс ёж уж рак лев як"):
        *reference, other = words.split()
        found = bleu_and_rouge([" ".join([*reference[:4], other, reference[5]])], [" ".join(reference)])
        bleu = (5 / 6 * 3 / 5 * 2 / 4 * 1 / 3) ** 0.25
        assert found == pytest.approx({"bleu": 100 * bleu, "rouge1": 500 / 6, "rouge2": 60, "rougeL": 500 / 6})


def test_sequence_to_sequence(cli):
    sentences = [np.random.default_rng(n).choice(list(NUMBERS), 4 + n % 2) for n in range(200)]
    write("en", "".join(" ".join(words) + "\n" for words in sentences))
    write("de", "".join(" ".join(NUMBERS[word] for word in words) + "\n" for words in sentences))
    keys = ("task=seq2seq", "data=pairs", "data.source=en", "data.target=de", "tokenizer=bpe", "task.smoothing=0.1")
    cli("train", *SMALL, *keys, "depth=2", "train.steps=150")
    metrics = result("run")["metrics"]
    assert metrics["bleu"] > 80
    assert scored(cli)["bleu"] == metrics["bleu"]
    assert cli("generate", "pretrained=run", "--prompt", " ".join(sentences[0])).out.split() == [
        NUMBERS[w] for w in sentences[0]
    ]


def test_images(cli):
    generator = np.random.default_rng(0)
    for number in range(40):
        pixels = generator.integers(60, size=(12, 12), dtype=np.uint8)
        pixels[slice(0, 6) if number % 2 else slice(6, 12)] += 150
        Path("images", name := "top" if number % 2 else "bottom").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(f"images/{name}/{number}.png")
    keys = ("task=image", "data=images", "data.path=images", "embedding.image_size=8", "embedding.patch_size=4")
    keys += ("positional=learned", "task.shift=1", "task.flip=true", "train.steps=40")
    cli("train", *SMALL, *keys)
    assert scored(cli, "--input", "images")["accuracy"] == 1
    assert result("run")["tokens"] == 40 * 16 * 5
    write("images/top/broken.png", "not an image")
    assert "broken.png is not an image" in cli("train", *SMALL, *keys, "overwrite=true", status=2).err
    assert result("run")["status"] == "completed"


def test_a_masked_model_is_fine_tuned_for_another_task(cli):
    cli(
        "train",
        *SMALL,
        "task=mlm",
        "data=tsv",
        "data.path=reviews.tsv",
        "data.columns=[0]",
        "train.length=16",
        "train.steps=2",
    )
    keys = ("pretrained=run", "task=classify", "data=tsv", "data.path=reviews.tsv")
    assert "was trained for none" in cli("eval", *keys, status=2).err
    cli("train", *keys, "train.steps=0", "out=tuned")
    before, after = (plugformer.load(folder).state_dict() for folder in ("run", "tuned"))
    assert set(result("tuned")["transfer"]["new"]) == {name for name in after if name.startswith("head.")}
    assert all(torch.equal(after[name], before[name]) for name in after if not name.startswith("head."))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "needs a trained model"),
        ("pretrained=run train.lr=1", "train.lr would do nothing in eval"),
        ("pretrained=run out=elsewhere", "out would do nothing in eval"),
        ("pretrained=run data.path=reviews.tsv --input reviews.tsv", "would do nothing beside data.path"),
        ("pretrained=run --input missing.txt", "missing.txt"),
        ("pretrained=bare", "needs data to score"),
        ("pretrained=mute --input reviews.tsv", "has no tokenizer"),
    ],
)
def test_eval_refusals(cli, arguments, message):
    cli("train", *SMALL, "data=tsv", "data.path=reviews.tsv", "data.columns=[0]", "train.steps=0")
    plugformer.save(plugformer.load("run"), "bare")
    plugformer.save(plugformer.build("dim=16", "depth=1"), "mute")
    assert message in cli("eval", *arguments.split(), status=2).err
