"""What later commands take from an earlier run, and what they refuse."""

import json

import pytest

import plugformer
from plugformer.composition.config import configure
from plugformer.registry.contracts.data import TextData
from plugformer.training.eval_job import scoring_job
from support.runs import TINY, json_lines, prose, result, reviews, table, write

BOOK = ("data=text", "data.path=book.txt", "train.length=8")
NORM = """
import torch, plugformer

class Mine(torch.nn.Module):
    def forward(self, x):
        return {formula}

@plugformer.hookimpl
def plugformer_register(registry):
    registry.add("norm", "mine", Mine)
"""


@pytest.fixture
def train(cli):
    write("book.txt", "".join(f"{text}\n" for text, _ in reviews()))
    return lambda *overrides, **expected: cli("train", "train.steps=2", *overrides, **expected)


@pytest.mark.parametrize(("optimizer", "rate"), [("adamw", 3e-3), ("muon", 1e-2)])
def test_fine_tuning_keeps_the_task_and_data_and_slows_down(train, optimizer, rate):
    train(*TINY, *BOOK, "task=mlm", f"optimizer={optimizer}", "out=run")
    train("pretrained=run", f"optimizer={optimizer}", "out=tuned")
    first, second = result("run"), result("tuned")
    assert (second["run"]["task"], second["data_hash"]) == (first["run"]["task"], first["data_hash"])
    assert (first["lr"], second["lr"]) == pytest.approx((rate, rate / 30))
    train(
        "pretrained=run",
        f"data.path={write('other.txt', prose(50, vocabulary='the film was bad'))}",
        "train.lr=0.5",
        "out=moved",
    )
    assert (result("moved")["run"]["data"]["path"], result("moved")["lr"]) == ("other.txt", 0.5)


def test_resume_refuses_an_edited_plugin(train, registry):
    keys = (*TINY, *BOOK, "--plugin", "edited_norm.py", "norm=mine", "out=run", "resume=true")
    write("edited_norm.py", NORM.format(formula="x.tanh()"))
    train(*keys)
    train(*keys)
    write("edited_norm.py", NORM.format(formula="x.tanh() * 2"))
    assert "the code of norm=mine has changed" in train(*keys, status=2).err


def test_a_plugin_that_leaks_the_future_is_refused(train, registry):
    write("leaky_norm.py", NORM.format(formula="x - x.mean(1, keepdim=True)"))
    assert "leaks the future" in train(*TINY, *BOOK, "--plugin", "leaky_norm.py", "norm=mine", status=2).err


def test_eval_says_what_it_scored(cli, train):
    train(*TINY, *BOOK, "out=run")
    printed = cli("eval", "pretrained=run", "--json")
    assert json.loads(printed.out)["length"] == 8
    assert "train.length=8" in printed.err and "trained on" not in printed.err
    assert "was trained on" in cli("eval", "pretrained=run", "--input", "./book.txt").err


class Repeated(TextData):
    def __init__(self, *, word: str = "a", times: int = 50):
        self.text = word * times

    def texts(self):
        return self.text, self.text


@pytest.mark.parametrize(
    ("trained_with", "given", "changes"),
    [
        ("", "data.validation=0.2", {"validation": 0.2}),
        ("", "data.validation=0.05", {"validation": 0.05}),
        ("data=repeated data.word=xy", "data.times=9", {"times": 9}),
        ("data=text data.path=book.txt", "data.documents=line", {"documents": "line"}),
        ("data=jsonl data.path=a.jsonl", "data.validation=0.5", {"validation": 0.5}),
        ("data=jsonl data.path=a.jsonl", "data.validation_path=b.jsonl", {"validation_path": "b.jsonl"}),
        ("task=classify data=tsv data.path=a.tsv", "data.header=false", {"header": False}),
        (
            "task=seq2seq data=pairs data.source=book.txt data.target=book.txt max_new_tokens=1",
            "data.source=a.tsv data.target=a.tsv",
            {"source": "a.tsv", "target": "a.tsv", "validation": 1.0},
        ),
        (
            "task=seq2seq data=pairs data.source=a.tsv data.target=a.tsv max_new_tokens=1 "
            "data.validation_source=book.txt data.validation_target=book.txt",
            "data.validation=0.2",
            {"validation": 0.2, "validation_source": None, "validation_target": None},
        ),
    ],
)
def test_eval_applies_data_options_to_the_runs_own_source(train, registry, trained_with, given, changes):
    plugformer.register("data", "repeated", Repeated)
    table("a.tsv", reviews())
    for name in ("a.jsonl", "b.jsonl"):
        json_lines(name, [{"text": text} for text, _ in reviews()])
    train(*TINY, *trained_with.split(), "tokenizer=byte", "train.steps=0", "out=run")
    job, _ = scoring_job(configure(["pretrained=run", *given.split()]))
    assert job.run.data.to_data() == result("run")["run"]["data"] | changes


def test_refusals_say_what_to_do(cli, train):
    train(*TINY, *BOOK, "out=run")
    for arguments, message in {
        "eval pretrained=run decoding=beam": "decoding would do nothing",
        "eval pretrained=run attention.dropout=0.5": "attention.dropout would do nothing",
        f"eval pretrained=run --input {write('new.txt', 'Zebra')}": "new.txt: The character 'Z'",
        "train hydra.sweep.dir=zz": "out=FOLDER",
        "train out=run resume=true": "data=text data.path=book.txt",
    }.items():
        assert message in cli(*arguments.split(), status=2).err


def test_generate_puts_the_trained_prefix_before_each_source(cli, train):
    keys = ("task=seq2seq", "data=tsv", f"data.path={table('pairs.tsv', reviews())}", "task.prefix=go_")
    train(*TINY, *keys, "max_new_tokens=3", "out=run")

    def score(*arguments):
        return json.loads(cli("generate", "pretrained=run", "--json", *arguments).out)["score"]

    assert (
        score("--prompt", "it") == score("--prefix", "", "--prompt", "go_it") != score("--prefix", "", "--prompt", "it")
    )
