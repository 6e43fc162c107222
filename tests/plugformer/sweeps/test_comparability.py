"""Arms are compared only where a metric means the same, and every report says what the terminal said."""

import json
from pathlib import Path

import pytest

from support.runs import reviews, table, write
from support.sweeps import DATA, MODEL, TEXT, TINY, report

FILES = ("report.md", "report.html", "report.tex", "report.json", "runs.csv")
PARTS = """
import torch
import plugformer

class Decay(plugformer.Attention):
    uses = frozenset()

    def __init__(self, dim):
        super().__init__()
        self.out = plugformer.Linear(dim, dim)

    def forward(self, x, context):
        return self.out(x * x.sigmoid())

class Declared(Decay):
    extra_flops = 16

class Twice(plugformer.FeedForward):
    def __init__(self, dim, *, hidden: int = 64):
        super().__init__()
        self.up, self.down = plugformer.Linear(dim, hidden), plugformer.Linear(hidden, dim)

    def forward(self, x, context):
        return self.down(self.up(self.down(self.up(x).relu())).relu())

@plugformer.hookimpl
def plugformer_register(registry):
    registry.add("attention", "decay", Decay)
    registry.add("attention", "declared", Declared)
    registry.add("feedforward", "twice", Twice)
"""


def groups():
    return [(group["metric"], group["arms"]) for group in report()["groups"]]


def assert_in_every_report(*phrases):
    assert [(n, p) for n in FILES for p in phrases if p not in Path("out", n).read_text()] == []


def without_identities():
    manifest = json.loads(Path("out/sweep.json").read_text())
    for arm in manifest["arms"]:
        del arm["identities"], arm["notes"]
    Path("out/sweep.json").write_text(json.dumps(manifest | {"format": 1}))


@pytest.mark.parametrize("keys", [(), ("tokenizer.size=3",), ("metric=bits_per_byte",)])
def test_a_tokenizer_that_loses_text_has_its_own_baseline(ablate, keys):
    arms = ablate("tokenizer=char,word", "seeds=2", *keys)
    assert [arm["verdict"] for arm in arms] == ["baseline", "baseline"]
    assert ["bits_per_byte" in arm["metrics"] for arm in arms] == [True, False]
    assert ("tokenizer.size=3" in arms[1]["command"]) == ("tokenizer.size=3" in keys)
    assert_in_every_report("cannot be compared across tokenizers", "loses some of the validation text")


def test_the_lossless_tokenizers_still_meet_and_so_in_an_older_folder(ablate, command):
    ablate("tokenizer=char,word,bpe", "seeds=1")
    assert groups() == [("bits_per_byte", [0, 2]), ("val_loss", [1])]
    without_identities()
    command("report", "out")
    assert groups() == [("bits_per_byte", [0, 2]), ("val_loss", [1])]


def test_targets_that_are_cut_are_not_the_same_targets(command):
    table("pairs.tsv", [["source", "target"], *((text, text[::-1]) for text, _ in reviews(20))])
    keys = (*MODEL, "task=seq2seq", "data=tsv", "data.path=pairs.tsv", "train.steps=1", "max_new_tokens=3", "seeds=1")
    keys += ("train.length=200,4,100", "metric=val_loss", "out=out")
    command("ablate", *keys)
    assert groups() == [("val_loss", [0, 1, 2])]  # by default, validation cuts none
    command("ablate", *keys, "task.whole_targets=false")
    assert groups() == [("val_loss", [0, 2]), ("val_loss", [1])]
    assert_in_every_report("is not scored on the same targets", "Truncated 20 of 20 targets")
    command("report", "out", "metric=bleu")
    assert groups() == [("bleu", [0, 1, 2])]


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (["train.length=8,16"], [[0, 1]]),
        (["task=mlm", "train.length=8,16"], [[0], [1]]),
        (["task=mlm", "tokenizer=char,bpe", "metric=accuracy"], [[0], [1]]),
        (["data.validation=0.1,0.2"], [[0], [1]]),
        (["data.documents=line", "task.isolate=true,false"], [[0, 1]]),
    ],
)
def test_what_is_compared(ablate, keys, expected):
    ablate(*keys, "seeds=1")
    assert [members for _, members in groups()] == expected


def test_a_generated_task_has_other_targets_at_another_length(command):
    keys = (*MODEL, "task=copy", "task.examples=4", "train.steps=1", "seeds=1", "eval.lengths=[20]", "out=out")
    command("ablate", *keys, "train.length=8,16")
    assert groups() == [("accuracy", [0]), ("accuracy", [1])]
    command("report", "out", "metric=accuracy@20")
    assert groups() == [("accuracy@20", [0, 1])]


def test_training_sets_are_compared_on_one_validation_set(ablate):
    write("short.txt", TEXT[:600])
    write("held.txt", TEXT[::-1])
    arms = ablate("data.path=text.txt,short.txt", "data.validation_path=held.txt", "norm=rms,layer", "seeds=1")
    assert groups() == [("val_loss", [0, 1, 2, 3])]
    assert arms[3]["name"] == "data.path=short.txt norm=layer"


def test_a_folder_of_runs_goes_by_identity_too(command):
    assert "validation tokens" in command("train", "-m", *TINY, "tokenizer=char,word,byte", "out=out").err
    command("report", "out")
    assert groups() == [("bits_per_byte", [0, 2]), ("val_loss", [1])]
    assert_in_every_report("loses some of the validation text")


def test_unequal_budgets_and_the_plans_notes_reach_every_report(ablate):
    ablate("train.steps=4,40", "pattern=local", "seeds=2")
    spent = "trained for 40 steps and 5,120 tokens, and the baseline for 4 steps and 512 tokens"
    assert_in_every_report(spent, "hides nothing within 16 tokens", "validation tokens.")
    ablate("norm=rms,layer", "seeds=1")
    assert "Unequal" not in Path("out/report.md").read_text()


def test_flops_that_a_part_does_not_declare_are_refused(command):
    write("parts.py", PARTS)
    keys = ("ablate", *TINY, "--plugin", "parts.py", "match=flops", "positional=none", "seeds=1", "out=out")
    assert "Warning" not in command(*keys, "attention=mha,declared,lstm", "--dry-run").out
    assert "flop_counter measures" in command(*keys, "feedforward=mlp,twice", status=2).err
    for budget in ("train.flops=1e6", "ladder.max_length=[16,32]"):
        miscounted = (*MODEL, *DATA, "--plugin", "parts.py", "feedforward=mlp,twice", budget, "out=out")
        assert "flop_counter measures" in command("ablate", *miscounted, status=2).err
    assert "attention=decay declares no FLOPs" in command(*keys, "attention=mha,decay").out
    assert_in_every_report("declares no FLOPs")


@pytest.mark.parametrize(
    "damage", [{"curve": None}, {"validations": [1]}, {"metrics": []}, {"seconds": "a"}, {"notes": 3}, {"run": None}]
)
def test_a_damaged_run_is_listed_and_the_rest_reported(ablate, command, damage):
    path = Path("out", ablate("norm=rms,layer", "seeds=2")[1]["runs"][0]["folder"], "result.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | damage))
    assert f"result.json is damaged: its '{next(iter(damage))}' is" in command("report", "out").out
    assert [arm["n"] for arm in report()["arms"]] == [2, 1]
    Path("out/sweep.json").unlink()
    command("report", "out")
    assert sorted(arm["n"] for arm in report()["arms"]) == [1, 2]


def test_out_cannot_follow_a_key_that_varies(command):
    for keys in (["train", "-m", "seed=1,2"], ["ablate", "seeds=2"]):
        assert "m/1 for" in command(*keys, *TINY, "out=m/${seed}", status=2).err
    assert not Path("m").exists()
    command("train", "-m", "norm=rms,layer", *TINY, "out=m/${dim}-${now:%S%f}")
    assert len(list(Path("m").glob("16-*/*/result.json"))) == 2
