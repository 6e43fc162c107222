"""`compile=auto`: when it compiles, that the runs of a sweep are treated alike, and that no result depends on it."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import plugformer
from plugformer.components.norms import RMSNorm
from plugformer.training import compile_rule
from plugformer.training.compile_rule import Runs, decide
from plugformer.training.compiling import CompiledModel
from support import assert_close
from support.runs import job, log_of, result, reviews, table, trained

pytestmark = pytest.mark.usefixtures("workplace")
COMPILE = torch.compile
LONG = "train.steps=1000000"
SWEEP = "dim=16 depth=1 heads=2 device=cpu data=text data.path=text.txt train.steps=4 train.length=16 seeds=2"


def in_place_of_inductor(backend, monkeypatch):
    """Every run is then long enough to compile. Only a run's own model is given `options`."""

    def compile_(function, options=None, **named):
        return COMPILE(function, **{"backend": backend if options else "eager"} | named)

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", compile_)
    monkeypatch.setitem(compile_rule.SAVED_SECONDS, "cpu", 1.0)


@pytest.fixture
def graphs(monkeypatch):
    """The graphs that runs have compiled so far. No kernels are built."""
    traced = []
    in_place_of_inductor(lambda graph, inputs: traced.append(graph) or graph, monkeypatch)
    return traced


def losses(run):
    return torch.tensor([line["loss"] for line in log_of(run.folder) if "loss" in line])


def results_in(folder):
    return [json.loads(path.read_text()) for path in Path(folder).rglob("result.json")]


def test_compiling_pays_by_the_work_that_shares_it(monkeypatch):
    """1,000 steps of 1,024 tokens through 2 layers of 64 save 6.6 s, and compiling costs 40."""
    monkeypatch.setattr(compile_rule, "_obstacle", lambda jobs: None)
    adamw, muon, wider = (job("dim=64", "depth=2", each) for each in ("seed=0", "optimizer=muon", "dim=72"))

    def compiles(*counts, **where):
        return decide([Runs(each, [], count) for each, count in counts], **where).compiles

    assert not compiles((adamw, 6))
    assert compiles((adamw, 7))
    assert compiles((adamw, 4), (muon, 4))
    assert not compiles((adamw, 4), (wider, 4))
    assert not compiles((adamw, 100), one_machine=False)
    long = "dim=64", "depth=2", "train.steps=10000"
    assert compiles((job(*long), 1), one_machine=False)
    assert not compiles((job(*long, "device=auto"), 1), one_machine=False)


def test_the_demo_and_the_default_run_do_not_compile(cli):
    assert "compile=auto" not in cli("ablate", "experiment=demo", "--dry-run").out
    assert decide([Runs(job("dim=128", "depth=4"), [])]) == compile_rule.Decision(False)


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        (["precision=bfloat16"], "in float32 alone"),
        (["train.extendable=true", "train.warmup=5"], "extendable"),
        (["task=classify", "data=tsv", "data.path=reviews.tsv", "train.batch_size=2"], "differ in shape"),
    ],
)
def test_one_arm_that_cannot_gain_keeps_them_all_eager(overrides, reason):
    table("reviews.tsv", [("text", "label"), *reviews()])
    decision = decide([Runs(job(LONG), []), Runs(job(LONG, *overrides), [])])
    assert not decision.compiles and reason in decision.note


@pytest.mark.slow
def test_it_does_without_a_compiler(monkeypatch, tmp_path):
    torch.compiler.reset()
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    with torch._inductor.config.patch({"cpp.cxx": (None, "no-such-compiler"), "compile_threads": 1}):
        decision = decide([Runs(job(LONG), [])])
    assert not decision.compiles and "no working compiler" in decision.note


class Branching(RMSNorm):
    def forward(self, x):
        return super().forward(x) * (1.0 if x.abs().max() > 0 else 2.0)


class Counting(RMSNorm):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x)


class Noisy(RMSNorm):
    """The compiler would swap NumPy's generator for PyTorch's."""

    def forward(self, x):
        return super().forward(x) * (torch.from_numpy(np.random.rand(16)).float() if self.training else 1)


class Looping(RMSNorm):
    def forward(self, x):
        for _ in range(150):
            x = x + 0.0
        return super().forward(x)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("part", "reason"),
    [(Branching, "cannot be compiled"), (Counting, "changes its attributes"), (Noisy, "differ"), (Looping, "too long")],
)
def test_a_part_that_cannot_be_traced_keeps_every_arm_eager(part, reason, graphs, registry):
    plugformer.register("norm", "odd", part)
    decision = decide([Runs(job(f"norm={name}", "train.length=8"), []) for name in ("rms", "odd")])
    assert not decision.compiles and reason in decision.note


@pytest.mark.slow
def test_an_arm_compiles_once_and_later_seeds_follow_the_first(graphs, monkeypatch):
    sweep = partial(plugformer.ablate, *SWEEP.split(), "dropout=0.1", "hydra/launcher=basic", quiet=True)
    arms = "norm=rms,layer", "optimizer=adamw,muon"
    compiled, eager = sweep(*arms, "out=auto"), sweep(*arms, "compile=false", "out=eager")
    assert len(graphs) == 2
    assert [(each["compiled"], each["fast_paths"]) for each in results_in("auto")] == [
        (True, {"torch.compile": "passed"})
    ] * 8
    assert_close(*(torch.tensor([run["val_loss"] for run in each.runs]) for each in (compiled, eager)))

    monkeypatch.setitem(compile_rule.SAVED_SECONDS, "cpu", 0.0)
    sweep(*arms, "out=auto", "seeds=3")
    assert [each["compiled"] for each in results_in("auto")] == [True] * 12
    sweep("norm=rms,layer", "out=short")
    monkeypatch.setitem(compile_rule.SAVED_SECONDS, "cpu", 1.0)
    sweep("norm=rms,layer", "out=short", "seeds=3")
    assert [each["compiled"] for each in results_in("short")] == [False] * 6


class Halving(plugformer.Callback):
    """From the third step on, by a hook."""

    def on_step(self, run, values):
        if run.step == 2:
            run.model.decoder.layers[0].feedforward.register_forward_hook(lambda module, inputs, out: out / 2)


class Dropping(plugformer.Callback):
    """The same, by an attribute."""

    def on_step(self, run, values):
        if run.step == 2:
            run.model.decoder.layers[0].feedforward.dropout.p = 0.5


@pytest.mark.slow
@pytest.mark.parametrize("callback", [Halving, Dropping])
def test_a_model_that_a_callback_changes_goes_on_eagerly(callback, graphs):
    run = trained("out=auto", callbacks=callback())
    assert_close(losses(run), losses(trained("compile=false", "out=eager", callbacks=callback())))
    assert len(graphs) == 1 and not run.result["compiled"]


def wrong_gradients(graph, inputs):
    def run(*arguments):
        return [x + (x - x.detach()) / 10 if x.requires_grad else x for x in graph(*arguments)]

    return run


def failing(graph, inputs):
    raise RuntimeError("Python.h: No such file or directory")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "reason"), [(wrong_gradients, "gradients differ"), (failing, "cannot be compiled")]
)
def test_a_fault_of_the_compiler_costs_only_speed(backend, reason, monkeypatch):
    in_place_of_inductor(backend, monkeypatch)
    with pytest.warns(plugformer.PluginWarning, match=reason):
        run = trained("out=auto")
    assert torch.equal(losses(run), losses(trained("compile=false", "out=eager")))
    assert not result("auto")["compiled"]


@pytest.mark.slow
def test_inductor_gives_the_eager_losses_with_dropout_and_keeps_short_attention():
    keys = "dropout=0.1", "train.length=32", "positional.fraction=0.5"
    run = trained(*keys, "compile=true", "out=compiled")
    assert_close(losses(run), losses(trained(*keys, "compile=false", "out=eager")))
    assert run.result["compiled"] and run.result["kernels"] == ["flash: matrix products, for a short sequence"]


@pytest.mark.slow
def test_short_attention_does_not_take_a_graph_for_each_length(graphs):
    model = plugformer.build("dim=32", "heads=2", "depth=1", "vocab_size=9").train()
    forward = CompiledModel(model, "short lengths")
    for length in (32, 40, 48, 56):
        ids = torch.arange(2 * length).view(2, length) % 9
        assert_close(forward(ids).logits, model(ids).logits)
    assert len(graphs) == 2
