"""The default `train.length`, and what validation scores under a shorter one. A token is a character here."""

import pytest
import torch

import plugformer
from plugformer.composition.config import configure
from plugformer.registry.contracts.parts import IGNORED
from plugformer.registry.contracts.training import Loss
from plugformer.tasks.chat import _windows
from plugformer.tasks.replies.loss_mask import LabelledRow
from plugformer.training.job import Job
from support.runs import TINY, job, json_lines, table, write

pytestmark = pytest.mark.usefixtures("workplace")
SIZES = [5, 9, 70, 150, 12, 7]
CLASSIFY = ("task=classify", "data=tsv", "data.path=a.tsv", "data.header=false")
CHAT = ("task=chat", "data=jsonl", "data.path=a.jsonl", "data.validation_path=b.jsonl")


def reviews(path="a.tsv", sizes=SIZES):
    return table(path, [("a" * size, number % 2) for number, size in enumerate(sizes)])


def chats(path, sizes, letter="a"):
    return json_lines(path, [{"prompt": letter * size, "completion": "b" * size} for size in sizes])


def train(*overrides, out="run"):
    return plugformer.train(*overrides, "train.steps=1", "train.batch_size=2", f"out={out}", quiet=True).result


def length_of(*overrides):
    return Job.prepare(configure(overrides)).run.train.length


@pytest.mark.parametrize(
    ("task", "row", "length"),
    [
        ("classify", lambda text, label: (text, label), 150),
        ("classify_pair", lambda text, label: (text, text, label), 301),  # with a separator
        ("similarity", lambda text, label: ("b", text, label), 150),
        ("seq2seq", lambda text, label: ("b" * len(text), text + text), 301),  # with EOS
        ("tag", lambda text, label: (f"{text} b", "X Y"), 152),
        ("chat", lambda text, label: (text, text), 300),
    ],
)
def test_the_default_length_holds_every_example(task, row, length):
    table("a.tsv", [row("a" * size, number % 2) for number, size in enumerate(SIZES)])
    default, ample = (job(*CLASSIFY, f"task={task}", *keys) for keys in ((), ("train.length=999",)))
    assert default.run.train.length == length
    assert len(default.task.lengths) == len(SIZES)
    ours, whole = (each.task.collate(torch.arange(len(SIZES))) for each in (default, ample))
    assert all(torch.equal(ours[name], whole[name]) for name in whole)


def test_short_examples_and_running_text_keep_the_usual_length():
    reviews(sizes=[3, 4, 5, 6])
    assert length_of(*TINY, *CLASSIFY) == length_of(*TINY, "data=text", "data.path=text.txt") == 64


def test_a_mixture_holds_the_longest_of_any_source():
    chats("a.jsonl", [3, 4, 5])
    chats("b.jsonl", [3, 50, 5])
    sources = ("data.sources.a.path=a.jsonl", "data.sources.b.path=b.jsonl")
    assert length_of(*TINY, "task=chat", "data=mixture", *sources) == 100


class Prompted(plugformer.Task):
    """It cuts its examples by itself, after a prompt that is longer than the usual length."""

    PROMPT = "a" * 100

    def __init__(self, data, tokenizer, length, *, pads: bool = False):
        splits, self.tokenizer = data.examples(("text", "label")), tokenizer
        tokenizer.fit(["a"], [])
        prompt, self.width = ("", length) if pads else (self.PROMPT, None)
        self.rows = [[tokenizer.encode(prompt + e.values[0])[:length] for e in split] for split in splits]

    def model_settings(self):
        return {"vocab_size": 2}

    def check(self, model):
        pass

    def collate(self, row):
        return {"inputs": torch.tensor([row + [1] * ((self.width or len(row)) - len(row))])}

    def batch(self, seed, step, size):
        return self.collate(self.rows[0][0])

    def validation(self, size):
        return map(self.collate, self.rows[1])

    def loss(self, model, batch):
        return Loss(model(batch["inputs"]).logits.sum(), 1)


@pytest.mark.parametrize(("pads", "prompt"), [("false", 100), ("true", 0)])
def test_a_plugins_examples_are_measured_for_it(registry, pads, prompt):
    plugformer.register("task", "prompted", Prompted)
    reviews()
    prepared = job(*CLASSIFY, "task=prompted", f"task.pads={pads}")
    assert sorted(len(row) - prompt for rows in prepared.task.rows for row in rows) == sorted(SIZES)
    assert prepared.run.train.length < 260


def test_a_new_model_gets_positions_for_its_examples_and_a_trained_one_keeps_its_own():
    reviews(sizes=[5, 1100, 6, 7])
    assert job(*CLASSIFY, "positional=learned").blueprint.spec.max_length == 1100
    assert job(*CLASSIFY, "positional=rope").blueprint.spec.max_length == 1024
    first = train(*TINY, *CLASSIFY, "positional=learned", "max_length=80")
    second = train("pretrained=run", f"data.path={reviews('b.tsv')}", out="tuned")
    for result in (first, second):
        assert (result["run"]["train"]["length"], result["model"]["max_length"]) == (80, 80)
        assert any(note.startswith("Warning: train.length=80 is the most") for note in result["notes"])


def test_a_huge_example_is_refused_unless_the_length_is_settled():
    reviews(sizes=[5, 6, 9000, 7])
    with pytest.raises(plugformer.ConfigError, match=r"a.tsv, line 3 has 9,000 tokens.*train.length: 9000 holds it"):
        job(*CLASSIFY)
    assert length_of(*TINY, *CLASSIFY, "train.length=9000") == 9000
    assert length_of(*TINY, *CLASSIFY, "positional=learned", "max_length=512") == 512


def test_a_run_at_the_default_length_resumes_and_is_the_run_at_that_length():
    reviews()
    stored = train(*TINY, *CLASSIFY)
    assert stored["run"]["train"]["length"] == 150
    assert (
        train(*TINY, *CLASSIFY, "resume=true") == train(*TINY, *CLASSIFY, "train.length=150", "resume=true") == stored
    )
    assert job(*CLASSIFY).fingerprint == job(*CLASSIFY, "train.length=150").fingerprint


def test_arms_with_other_tokens_or_positions_are_scored_on_the_same_targets():
    reviews()
    arms = [job(*CLASSIFY, key) for key in ("tokenizer=char", "tokenizer=word", "positional=learned")]
    assert [arm.run.train.length for arm in arms] == [150, 64, 150]
    assert arms[0].metric_identities == arms[1].metric_identities == arms[2].metric_identities


def test_the_length_of_an_earlier_run_carries_over():
    write("long.txt", " ".join(f"to be or not {n}" for n in range(200)))
    train(*TINY, "data=text", "data.path=long.txt", "train.length=256", "eval.every=1")
    train("pretrained=run", out="further")
    plugformer.save(plugformer.load("run"), "moved")
    write("other.txt", "not to be")
    for source in ("run", "run/checkpoint", "run/best", "further", "moved"):
        assert length_of(f"pretrained={source}", "data=text", "data.path=long.txt") == 256
        assert plugformer.evaluate(f"pretrained={source}", input="other.txt", quiet=True)["length"] == 256


def test_new_examples_are_not_cut_for_an_earlier_runs_length():
    reviews()
    train(*TINY, *CLASSIFY, "train.length=100")
    assert length_of("pretrained=run") == plugformer.evaluate("pretrained=run", quiet=True)["length"] == 100
    assert length_of("pretrained=run", f"data.path={reviews('b.tsv', [1, 2, 3, 4])}") == 100
    assert length_of("pretrained=run", f"data.path={reviews('b.tsv', [1, 2, 300, 4])}") == 300
    assert plugformer.evaluate("pretrained=run", input="b.tsv", quiet=True)["length"] == 300


def test_validation_scores_every_reply_token_at_any_length():
    """No layer lets tokens meet, so the loss does not depend on how much context a window gives."""
    chats("a.jsonl", [2, 3])
    chats("b.jsonl", [4, 11, 40])
    train(*TINY, *CHAT, "depth=1", "positional=none", "pattern=local", "pattern.window=1")
    short, whole = (plugformer.evaluate("pretrained=run", f"train.length={n}", quiet=True) for n in (8, 80))
    assert short["val_loss"] == pytest.approx(whole["val_loss"], rel=1e-5)
    short, whole = (job(*CHAT, f"train.length={n}") for n in (8, 80))
    assert short.metric_identities == whole.metric_identities
    batches = list(short.task.validation(4))
    assert sum(int((batch["targets"] != IGNORED).sum()) for batch in batches) == 5 + 12 + 41
    assert max(batch["inputs"].shape[1] for batch in batches) == 8


@pytest.mark.parametrize(("width", "opening"), [(2, []), (3, [0]), (6, [0, 1]), (7, []), (30, [0])])
def test_windows_hold_each_label_once_after_the_tokens_that_precede_it(width, opening):
    ids = list(range(23))
    labels = [token if token % 9 > 3 else IGNORED for token in ids]
    windows = list(_windows(LabelledRow(ids, labels), width, opening))
    assert [label for w in windows for label in w.labels if label != IGNORED] == [t for t in ids if t % 9 > 3]
    for window in windows:
        assert len(window.ids) == len(window.labels) <= width and window.ids[: len(opening)] == opening
        assert all(window.ids[n - 1 : n + 1] == [t - 1, t] for n, t in enumerate(window.labels) if t != IGNORED)


def test_a_short_length_cuts_no_reference_and_no_output():
    reference = "a b c d e f g h i j k l"
    table("a.tsv", [("x", "y")] * 2)
    table("b.tsv", [("z", reference)])
    keys = (*CLASSIFY, "task=seq2seq", "data.validation_path=b.tsv")
    short, whole = (job(*keys, f"train.length={n}") for n in (4, 64))
    assert short.metric_identities == whole.metric_identities
    assert next(short.task.validation(1))["targets"].shape == (1, len(reference) + 1)
    model, ids = short.blueprint.outline(), short.task.tokenizer.encode(reference)
    model.generate = lambda sources, most, seed: [type("Result", (), {"tokens": ids[:most]})]
    assert short.task.metrics(model, 0.0)["bleu"] == pytest.approx(100)
    limited = job(*keys, "train.length=4", "positional=learned", "max_length=10")
    assert next(limited.task.validation(1))["targets"].shape == (1, 10)
    assert any(note.startswith("Warning: 1 validation target(s)") for note in limited.notes)
