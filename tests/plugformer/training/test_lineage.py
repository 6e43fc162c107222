"""What later commands take from an earlier run, and what they refuse."""

import json

import pytest

from plugformer.registry.discovery import load_file
from support.runs import TINY, result, reviews, table, write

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
    train("pretrained=run", f"data.path={write('other.txt', 'the film ' * 50)}", "train.lr=0.5", "out=moved")
    assert (result("moved")["run"]["data"]["path"], result("moved")["lr"]) == ("other.txt", 0.5)


def test_resume_refuses_an_edited_plugin(train, registry):
    keys = (*TINY, *BOOK, "--plugin", "edited_norm.py", "norm=mine", "out=run", "resume=true")
    write("edited_norm.py", NORM.format(formula="x.tanh()"))
    train(*keys)
    train(*keys)
    write("edited_norm.py", NORM.format(formula="x.tanh() * 2"))
    load_file.cache_clear()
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
