"""Faults that show only at length, in training mode, in gradients or in half precision; and checks that cannot run."""

import json
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import plugformer
from plugformer.components.attention.softmax import MultiHead
from plugformer.components.backends import reference
from plugformer.components.seeds import generator_states
from plugformer.composition.config import configure
from plugformer.conformance import CheckSkipped, LawBroken, checks
from plugformer.training.checks import probe
from plugformer.training.job import Job
from support.runs import TINY

BRIEF = ("architecture=decoder_only", "backend=flash")


class LeaksLate(MultiHead):
    def __init__(self, dim, heads, norm, *, chunk: int = 64):
        super().__init__(dim, heads, norm)
        self.chunk = chunk

    def forward(self, x, context):
        late = (context.order >= self.chunk)[..., None]
        return super().forward(x, context) + late * F.pad(x, (0, 0, -1, 1))


class Capacity(plugformer.FeedForward):
    def __init__(self, dim):
        super().__init__()
        self.expert = plugformer.Linear(dim, dim)

    def forward(self, x, context):
        chosen = (x[..., :1] > 0).flatten()
        return self.expert(x) * (chosen & (chosen.cumsum(0) <= 64)).view(*x.shape[:2], 1)


class BatchMean(nn.Module):
    def __init__(self, *, axes: tuple[int, ...] = (0, 1), noise: float = 0.0):
        super().__init__()
        self.axes, self.noise = axes, noise

    def forward(self, x):
        if self.training and self.noise:
            x = x + self.noise * torch.randn_like(x)
        return x - x.mean(self.axes, keepdim=True) if self.training and len(x) > 1 and self.axes else x


class NextPosition(nn.Module):
    def forward(self, x):
        return x + F.pad(x, (0, 0, -1, 1))


class LeaksWithGradients(nn.Module):
    def forward(self, x):
        return x + x.roll(-1, 1) if torch.is_grad_enabled() else x


class LeaksWhenDeep(plugformer.FeedForward):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, context):
        return x.roll(-1, 1) if self.layer == 3 else x


class ForgetsTheMask(plugformer.Backend):
    def plan(self, request):
        sight = replace(request.sight, causal=False) if request.dropout else request.sight
        return lambda *tensors: reference.attend(replace(request, sight=sight), *tensors)


class IgnoresDropout(plugformer.Backend):
    def plan(self, request):
        return lambda *tensors: reference.attend(replace(request, dropout=0.0), *tensors)


class DeclinesAll(IgnoresDropout):
    def declines(self, request):
        return "never"


class Tanh(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.save_for_backward(out := x.tanh())
        ctx.factor = factor
        return out

    @staticmethod
    def backward(ctx, upstream):
        return ctx.factor * upstream * (1 - ctx.saved_tensors[0] ** 2), None


class HandWritten(nn.Module):
    def __init__(self, *, factor: float = -1.0):
        super().__init__()
        self.factor = factor

    def forward(self, x):
        return Tanh.apply(x.float(), self.factor).to(x.dtype)


class RunningMean(plugformer.Attention):
    uses = frozenset()

    def forward(self, x, context):
        totals = [x[:, 0]]
        for column in x.unbind(1)[1:]:
            totals.append(totals[-1] + column)
        return torch.stack(totals, 1) / (context.order[..., None] + 1)


class ReadsValues(nn.Module):
    def forward(self, x):
        return x if bool(x.isfinite().all()) else x * 0


class Cancels(plugformer.Backend):
    def plan(self, request):
        return lambda query, key, value: reference.attend(request, query, key, value + 1e4 - 1e4)


class WarmsUp(nn.Module):
    steps = 0

    def counters(self):
        return {}

    def after_update(self, counts):
        self.steps += 1

    def forward(self, x):
        return x.tanh() * (1 + self.steps)


class InAList(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.gains = [nn.Parameter(torch.ones(dim))]

    def forward(self, x):
        return x * self.gains[0].to(x)


class CountsPadding(plugformer.FeedForward):
    def forward(self, x, context):
        context.add_loss(x.square().mean())
        return x


class RReLU(nn.Module):
    def forward(self, x):
        return F.rrelu(x, training=self.training)


class DropsRows(plugformer.FeedForward):
    def forward(self, x, context):
        return x * (torch.rand(len(x), 1, 1, device=x.device) > 0.05) if self.training else x


class DropsTheLayer(plugformer.FeedForward):
    def forward(self, x, context):
        return x * 0 if self.training and random.random() < 0.05 else x


class Spectral(plugformer.FeedForward):
    def __init__(self, dim):
        super().__init__()
        self.layer = nn.utils.parametrizations.spectral_norm(nn.Linear(dim, dim))

    def forward(self, x, context):
        return self.layer(x)


def run(kind, cls, law, *options):
    plugformer.register(kind, "part", cls)
    company = BRIEF[: 1 if kind == "backend" else 2] + ("positional=none",) * (kind == "attention")
    found = [check for check in checks(f"{kind}=part", *options, *company) if check.law.name == law]
    assert found
    return [check.run() for check in found]


@pytest.mark.parametrize(
    ("kind", "cls", "options", "law", "said"),
    [
        ("attention", LeaksLate, [], "causality", "3 x 96"),
        ("attention", LeaksLate, ["attention.chunk=600"], "causality", "3 x 612"),
        ("feedforward", Capacity, [], "padding", "a row"),
        ("norm", BatchMean, [], "causality", "in training mode"),
        ("norm", BatchMean, ["norm.axes=[0]"], "padding", "in training mode"),
        ("norm", BatchMean, ["norm.axes=[0]", "norm.noise=0.1"], "padding", "in training mode"),
        ("norm", LeaksWithGradients, [], "causality", "in training mode"),
        ("feedforward", LeaksWhenDeep, [], "training", "leaks the future"),
        ("backend", ForgetsTheMask, [], "causality", "in training mode"),
        ("backend", IgnoresDropout, [], "dropout", "drops 0%"),
        ("backend", DeclinesAll, [], "serving", "declines them all"),
        ("backend", Cancels, [], "backends", "looks like rounding"),
        ("activation", HandWritten, [], "derivatives", "slope"),
        ("activation", HandWritten, ["activation.factor=1.05"], "derivatives", "slope"),
        ("attention", RunningMean, [], "precision", "attention is"),
        ("norm", WarmsUp, [], "training", "would load as another model"),
        ("norm", InAList, [], "gradients", "not among the model's"),
        ("feedforward", CountsPadding, [], "padding", "aux_loss differs"),
        ("norm", BatchMean, ["norm.noise=3"], "causality", "in training mode"),
        ("norm", BatchMean, ["norm.noise=3"], "training", "leaks the future"),
    ],
)
def test_each_fault_fails_its_law(registry, kind, cls, options, law, said):
    with pytest.raises(LawBroken, match=said) as failure:
        run(kind, cls, law, *options)
    assert failure.value.law.name == law
    assert ("looks like rounding" in str(failure.value)) == (cls is Cancels)


def test_sound_parts_of_those_sorts_pass(registry):
    assert run("activation", HandWritten, "derivatives", "activation.factor=1") == [None]
    for law in ("causality", "padding", "derivatives", "training"):
        assert run("norm", BatchMean, law, "norm.axes=[]", "norm.noise=0.1") == [None]


def test_what_cannot_be_judged_is_skipped(registry):
    assert "draws noise" in run("norm", BatchMean, "cache", "norm.axes=[]", "norm.noise=0.1")[0]
    assert (
        "surrogate" in run("activation", type("Meant", (HandWritten,), {"surrogate_gradients": True}), "derivatives")[0]
    )
    assert "meta device" in run("norm", ReadsValues, "moving")[0]
    with pytest.warns(CheckSkipped, match="meta device"):
        next(check for check in checks("norm=part") if check.law.name == "moving")()


def test_the_command_counts_skipped_checks_apart_and_fails_if_none_ran(cli, registry):
    plugformer.register("norm", "reads", ReadsValues)
    printed = cli("check", "norm=reads", *BRIEF).out
    assert "1 skipped" in printed and "skipped moving (1): the meta device" in printed
    plugformer.register("backend", "never", DeclinesAll)
    assert "checks passed" not in cli("check", "backend=never", BRIEF[0], status=1).out
    (outcome,) = json.loads(cli("check", "norm=rms", BRIEF[0], "backend=never", "--json", status=1).out)
    assert (outcome["passed"], outcome["broken"], len(outcome["skipped_checks"])) == (0, {}, outcome["checks"])


@pytest.mark.parametrize(("axes", "said"), [("[0,1]", "leaks the future"), ("[0]", "leaks between the rows")])
@pytest.mark.parametrize("command", ["train", "ablate"])
def test_the_probe_has_two_rows(cli, registry, command, axes, said):
    plugformer.register("norm", "part", BatchMean)
    printed = cli(command, *TINY, "norm=part", f"norm.axes={axes}", "train.steps=1", status=2).err
    assert said in printed and "in training mode" in printed


def test_the_probe_keeps_every_layer_of_a_plugin(cli, registry):
    plugformer.register("feedforward", "part", LeaksWhenDeep)
    assert "leaks the future" in cli("ablate", *TINY, "depth=4", "feedforward=part", "train.steps=1", status=2).err


@pytest.mark.parametrize("depth", [1, 12])
def test_eval_refuses_a_leak_as_train_does(cli, registry, depth):
    """The deep one overflows under the probe's first weights."""
    plugformer.register("norm", "part", NextPosition)
    model = plugformer.build(*TINY[:3], f"depth={depth}", "norm=part", "vocab_size=256")
    model.tokenizer = plugformer.component("tokenizer", "byte")
    plugformer.save(model, "elsewhere")
    assert "cannot be scored: it leaks the future" in cli("eval", "pretrained=elsewhere", "data=pydoc", status=2).err


@pytest.mark.parametrize(
    ("kind", "cls"),
    [
        ("activation", RReLU),
        pytest.param("feedforward", DropsRows, marks=pytest.mark.thorough),
        ("feedforward", DropsTheLayer),
        ("feedforward", Spectral),
    ],
)
def test_noise_and_moving_buffers_break_no_law(cli, registry, kind, cls):
    plugformer.register(kind, "part", cls)
    printed = cli("check", f"{kind}=part", *BRIEF).out
    assert "skipped" in printed and "training" in printed.partition("\n")[0]


@pytest.mark.parametrize("draw", [random.random, np.random.random, lambda: torch.rand(())])
def test_noise_from_any_global_generator_is_not_taken_for_a_leak(cli, registry, draw, thorough):
    """Sixteen layers, each dropped now and then. Were the draws left free, the probe's passes would differ."""

    class Drops(plugformer.FeedForward):
        def forward(self, x, context):
            return x * 0 if self.training and draw() < 0.02 else x

    plugformer.register("feedforward", "part", Drops)
    job = Job.prepare(configure([*TINY, "depth=16", "feedforward=part"]))
    for seed in range(8 if thorough else 3):
        random.seed(seed), np.random.seed(seed)
        before = generator_states()
        probe(job)
        assert generator_states() == before
