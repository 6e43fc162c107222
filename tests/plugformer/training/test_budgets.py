"""Budgets in tokens, FLOPs and seconds, and the note on repeated data."""

import itertools
import json
import math
import time
import types
from pathlib import Path

import pytest

import plugformer
from plugformer.training import loop
from support.runs import TINY, assert_same_weights, job, log_of, reviews, table, write
from support.sweeps import TEXT

RUN = (*TINY, "data=text", "data.path=text.txt", "train.batch_size=4", "train.length=16")


def train(*overrides, **keywords):
    return plugformer.train(*RUN, *overrides, quiet=True, **keywords)


def test_a_budget_of_tokens_is_the_run_of_as_many_steps(workplace):
    by_tokens, by_steps = train("train.tokens=640", "out=a"), train("train.steps=10", "out=b")
    assert by_tokens.result["tokens"] == 640 and by_tokens.metrics == by_steps.metrics
    assert_same_weights("a", "b")
    assert train("train.tokens=641", "out=c").result["steps"] == 11


def test_flops_are_three_forward_passes_with_the_head(workplace):
    result = train("train.flops=1e7", "out=a").result
    weights = 4 * 16 * 16 + 3 * 16 * 48 + 16 * result["model"]["vocab_size"]
    per_step = 64 * 3 * (2 * weights + 4 * 16 * 8.5)  # a query sees 8.5 keys on average
    assert result["flops"] == result["steps"] * per_step
    assert 1e7 <= result["flops"] < 1e7 + per_step


def test_attention_is_charged_at_the_lengths_that_examples_have(workplace):
    sizes = [10] * 30 + [200] * 2  # so each batch of 16 is half an epoch
    rows = [(f"{index:02d}".ljust(size, "a"), "ab"[index % 2]) for index, size in enumerate(sizes)]
    held_out = table("held.tsv", [("b" * 5, "a"), ("a" * 5, "b")])
    data = "task=classify", "data=tsv", f"data.path={table('rows.tsv', rows)}", f"data.validation_path={held_out}"
    run = *TINY, *data, "train.steps=2"
    result = plugformer.train(*run, "out=a", quiet=True).result
    full = plugformer.train(*run, "train.flops_at_full_length=true", "out=b", quiet=True).result
    lengths = [size + (result["tokens"] - sum(sizes)) // 32 for size in sizes]  # with any special tokens
    pairs_not_computed = sum(length * (max(lengths) - length) for length in lengths)
    assert full["flops"] - result["flops"] == pytest.approx(3 * 4 * 16 * pairs_not_computed, rel=0.01)


def test_tokens_per_parameter(workplace):
    result = train("train.tokens_per_parameter=0.25", "out=a").result
    assert 0 <= result["tokens"] - result["parameters"] / 4 < 64


def test_examples_of_unequal_lengths_meet_the_budget_under_any_seed(workplace):
    data = "task=classify", "data=tsv", f"data.path={table('rows.tsv', reviews(200))}", "train.tokens=5e4"
    jobs = [job(*data, f"seed={seed}") for seed in (0, 1)]
    steps = jobs[0].run.train.steps
    assert jobs[1].run.train.steps == steps
    read = sum(jobs[1].task.tokens(jobs[1].task.batch(1, step, 16)) for step in range(steps))
    assert read == pytest.approx(5e4, rel=0.05)


@pytest.fixture(params=["growing", "shrinking"])
def changing(request, registry, workplace):
    """Overrides for a task whose batches change in size only after the first few, and the tokens in each."""
    lengths = [4] * 5 + [16] * 200 if request.param == "growing" else [16] * 5 + [4] * 200

    class Changing(registry["task"]["copy"].cls):
        def __init__(self):
            super().__init__(16, examples=2)

        def batch(self, seed, step, size):
            return {name: rows[:, -lengths[step] :] for name, rows in super().batch(seed, step, size).items()}

    plugformer.register("task", "changing", Changing)
    return (*TINY, "task=changing", "train.batch_size=2"), [2 * length for length in lengths]


def rates(folder):
    return [record["lr"] for record in log_of(folder) if "lr" in record]


def test_batches_that_change_in_size_stop_at_the_budget_and_so_does_the_schedule(changing):
    run, tokens = changing
    result = plugformer.train(*run, "train.tokens=300", "train.lr=1e-2", "out=a", quiet=True).result
    steps = next(steps for steps in range(len(tokens)) if sum(tokens[:steps]) >= 300)
    assert (result["status"], result["steps"], result["tokens"]) == ("completed", steps, sum(tokens[:steps]))
    assert "stopped" not in result and max(rates("a")) == 1e-2
    assert rates("a")[-1] == pytest.approx(1e-2 / (0.6 * steps))
    for key, amount in (("flops", result["flops"]), ("tokens_per_parameter", 300 / result["parameters"])):
        assert plugformer.train(*run, f"train.{key}={amount}", f"out={key}", quiet=True).result["steps"] == steps


def test_batches_that_change_in_size_resume_and_extend_exactly(changing):
    def go(*overrides, **keywords):
        plugformer.train(*changing[0], "train.extendable=true", "train.warmup=1", *overrides, quiet=True, **keywords)

    go("train.tokens=300", "out=short")
    go("train.tokens=500", "out=long")
    with pytest.raises(KeyboardInterrupt):
        go("train.tokens=300", "out=a", callbacks=Ticking(until=8))
    go("train.tokens=300", "out=a", "resume=true")
    assert_same_weights("a", "short")
    go("train.tokens=500", "out=a", "resume=true")
    assert_same_weights("a", "long")


def test_a_run_of_format_1_keeps_the_steps_that_were_planned_for_it(changing):
    run = (*changing[0], "train.tokens=300", "out=a")
    with pytest.raises(KeyboardInterrupt):
        plugformer.train(*run, callbacks=Ticking(until=2), quiet=True)
    state = json.loads((path := Path("a/state/step-2/state.json")).read_text())
    del state["follows_budget"]
    path.write_text(json.dumps(state | {"format": 1}))
    result = plugformer.train(*run, "resume=true", quiet=True).result
    assert result["steps"] == math.ceil(300 / changing[1][0])


@pytest.fixture
def clock(monkeypatch):
    """Each reading is an eighth of a second after the last."""
    ticks = itertools.count()
    monkeypatch.setattr(
        loop, "time", types.SimpleNamespace(perf_counter=lambda: next(ticks) / 8, monotonic=time.monotonic)
    )


class Ticking(plugformer.Callback):
    """It hears every step, so that every step is timed."""

    def __init__(self, until=None):
        self.until = until

    def on_step(self, run, figures):
        if run.step == self.until:
            raise KeyboardInterrupt


def test_a_timed_run_ends_on_time_with_the_schedule_of_its_steps(workplace, clock):
    timed = train("train.seconds=5", "out=a", callbacks=Ticking()).result
    assert (timed["status"], timed["steps"], timed["seconds"]) == ("completed", 40, 5) and "stopped" not in timed
    train("train.steps=40", "out=b")
    ours, theirs = ([record["lr"] for record in log_of(folder) if "lr" in record] for folder in "ab")
    assert ours[1:] == pytest.approx(theirs[1:]) and ours[0] < theirs[0]


def test_a_timed_run_resumes_with_the_time_that_is_left(workplace, clock):
    with pytest.raises(KeyboardInterrupt):
        train("train.seconds=5", "out=a", callbacks=Ticking(until=15))
    assert train("train.seconds=5", "out=a", "resume=true", callbacks=Ticking()).result["steps"] == 40


def test_the_command_lines_budget_replaces_an_experiments(workplace):
    write("conf/experiment/mine.yaml", "# @package _global_\ntrain: {tokens: 640}")
    steps = [
        train("experiment=mine", *given, f"out={i}", config_dirs="conf").result["steps"]
        for i, given in enumerate([[], ["train.steps=3"], ["train.flops=1"]])
    ]
    assert steps == [10, 3, 1]
    assert job("experiment=gated", "train.tokens=2048").run.train.steps == 2
    assert "val_loss" in plugformer.evaluate("experiment=mine", "pretrained=0", config_dirs="conf", quiet=True)


def test_a_run_can_be_extended_to_a_larger_budget(workplace):
    same = "train.extendable=true", "train.warmup=1"
    train(*same, "train.tokens=640", "out=a")
    train(*same, "train.tokens=1280", "out=a", "resume=true")
    train(*same, "train.steps=20", "out=b")
    assert_same_weights("a", "b")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["train.tokens=100", "train.steps=5"], "both say how long"),
        (["train.flops=1e9", "train.seconds=5"], "both say how long"),
        (["train.tokens=0"], "train.tokens"),
        (["train.flops=1e300"], "past the limit"),
        (["train.seconds=5", "train.extendable=true"], "leaves open"),
    ],
)
def test_refusals(overrides, message):
    with pytest.raises(plugformer.ConfigError, match=message):
        job(*overrides)


def test_a_run_says_when_it_will_repeat_its_data(workplace):
    def notes(*overrides):
        return [note for note in job(*overrides).notes if "repeats" in note]

    tokens = len(job(*RUN).task.corpus.training)
    assert tokens == pytest.approx(0.9 * len(TEXT), abs=2)
    assert notes(*RUN, f"train.tokens={tokens // 2}") == [] == notes("task=copy", "train.steps=1000000")
    assert f"{6400 / tokens:.1f} times over" in notes(*RUN, "train.tokens=6400")[0]
    rows = "task=classify", "data=tsv", f"data.path={table('rows.tsv', reviews(100))}", "data.validation=0.2"
    assert "3.0 times over" in notes(*rows, "train.steps=15")[0]


def test_a_printed_config_has_only_the_budget_that_counts(cli):
    assert " steps:" not in cli("train", "--cfg", "job", "train.tokens=1e6").out


def test_a_budget_that_ends_within_the_warm_up_is_refused(workplace):
    with pytest.raises(plugformer.ConfigError, match=r"2 steps, all within train\.warmup=2,"):
        plugformer.train(
            *TINY, "task=copy", "train.length=8", "train.batch_size=2", "train.tokens=32", "train.warmup=2"
        )


def test_a_budget_of_flops_that_a_part_miscounts_is_refused(registry, workplace):
    class Twice(plugformer.FeedForward):
        def __init__(self, dim: int):
            super().__init__()
            self.layer = plugformer.Linear(dim, dim)

        def forward(self, x, context):
            return self.layer(self.layer(x))

    plugformer.register("feedforward", "twice", Twice)
    run = *TINY, "task=copy", "task.examples=2", "train.length=8", "feedforward=twice", "train.flops=1e6", "out=a"
    with pytest.raises(plugformer.ConfigError, match="flop_counter measures"):
        plugformer.train(*run)
    Twice.extra_flops = 2 * 16 * 16
    assert plugformer.train(*run, quiet=True).result["status"] == "completed"
