"""Parts that would give a wrong number without any error. Each is refused before training, and fails `check`."""

from pathlib import Path

import pytest
import torch
from torch import nn

import plugformer
from plugformer.conformance import LawBroken, checks
from plugformer.training.checks import probe
from support import small, tokens
from support.runs import TINY, job

RUN = (*TINY, "task=copy", "train.length=16", "train.steps=2", "train.batch_size=2")


class RunningScale(nn.Module):
    """A norm that divides by a moving average, which it keeps as `held` says."""

    def __init__(self, dim, *, held: str = "attribute"):
        super().__init__()
        if held == "attribute":
            self.scale = torch.ones(dim)
        else:
            self.register_buffer("scale", torch.ones(dim), persistent=held == "buffer")

    def forward(self, x):
        out = x.tanh() / self.scale.to(x, copy=True)
        if self.training:
            self.scale = 0.99 * self.scale + 0.01 * x.detach().abs().mean((0, 1)).to(self.scale)
        return out


class Counts(nn.Module):
    """Its count of updates acts from step `start` on, in every mode or in training alone."""

    def __init__(self, *, start: int = 0, always: bool = True):
        super().__init__()
        self.start, self.always, self.steps = start, always, 0

    def counters(self):
        return {}

    def after_update(self, counts):
        self.steps += 1

    def forward(self, x):
        return x.tanh() * (1 + (self.steps > self.start and (self.always or self.training)))


class NoParameter(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.gain = torch.ones(dim, requires_grad=True)

    def forward(self, x):
        return x.tanh() * self.gain


class ScaledParameter(NoParameter):
    def __init__(self, dim):
        super().__init__(dim)
        self.gain = 1 + nn.Parameter(torch.zeros(dim))


class WeightNormed(nn.Module):
    """Its `weight` is a plain tensor too, but is made anew from real parameters in each pass."""

    def __init__(self, dim):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(dim))
        self.weight = self.gain / self.gain.norm()

    def forward(self, x):
        self.weight = self.gain / self.gain.norm()
        return x.tanh() * self.weight


class UpdatesWithoutCounts(nn.Tanh):
    def __init__(self):
        super().__init__()

    def after_update(self):
        pass


class Drawn(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.gain = torch.rand(dim)

    def forward(self, x):
        return x.tanh() * self.gain


class KeepsNotes(nn.Module):
    """Its plain attributes change, and no result depends on them."""

    calls, table = 0, None

    def forward(self, x):
        self.calls, self.latest = self.calls + 1, x
        if self.table is None:
            self.table = torch.linspace(1, 2, x.shape[-1])
        return x.tanh() * self.table


class OwnNoise(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator().manual_seed(0)

    def forward(self, x):
        return x.tanh() + self.training * 0.1 * torch.randn(x.shape, generator=self.generator)


class SecondModel(plugformer.Sublayers):
    def __init__(self, dim, attention, cross_attention, feedforward, norm, dropout, vocab_size, *, share: float = 1.0):
        super().__init__(dim, attention, cross_attention, feedforward, norm, dropout)
        self.inner, self.share = plugformer.build(f"dim={dim}", "depth=1", "heads=2", f"vocab_size={vocab_size}"), share

    def forward(self, x, context):
        for name, sublayer, its_context in self.steps(context):
            x = x + sublayer(self.norms[name](x), its_context)
        return x + self.share * self.inner(context.tokens, context.mask).hidden


class Shifts(plugformer.FeedForward):
    def forward(self, x, context):
        return nn.functional.pad(x, (0, 0, 1, -1))


class Halves(plugformer.SoftmaxAttention):
    def mix_values(self, query, key, value, context):
        halves = zip(*(tensor.chunk(2, 1) for tensor in (query, key, value)), strict=True)
        return torch.cat([context.attend(*half) for half in halves], 1)


class Quantised(plugformer.SoftmaxAttention):
    def keys_and_values(self, x, context):
        def project(x):
            return {name: (32 * t).clamp(-127, 127).to(torch.int8) for name, t in self.project(x, context).items()}

        return {name: tensor.to(x.dtype) / 32 for name, tensor in context.recall(x, project).items()}


def pattern(rule):
    return type("Rule", (plugformer.Pattern,), {"allows": lambda self, query, key: rule(query, key)})


@pytest.mark.parametrize(
    ("kind", "cls", "more", "said", "law"),
    [
        ("norm", RunningScale, [], "load as another model", "saving"),
        ("norm", RunningScale, ["norm.held=unsaved"], "load as another model", "saving"),
        ("norm", Counts, [], "load as another model", "saving"),
        ("norm", Counts, ["norm.always=false"], "a resumed run would go another way", "saving"),
        ("norm", NoParameter, [], "gain asks for a gradient", "saving"),
        ("norm", ScaledParameter, [], "gain asks for a gradient", "saving"),
        ("norm", UpdatesWithoutCounts, [], "after_update(self, counts)", "saving"),
        ("norm", Drawn, [], "load as another model", "saving"),
        ("block", SecondModel, [], "KV cache is wrong", "cache"),
        ("block", SecondModel, ["block.share=0.01"], "KV cache is wrong", "cache"),
        ("feedforward", Shifts, [], "KV cache is wrong", "cache"),
        ("attention", Halves, ["positional=alibi"], "heads at a time", "causality"),
        ("pattern", pattern(lambda q, k: (k <= q) | (k < 4)), [], "later key", "determinism"),
    ],
)
def test_each_is_refused_before_training_and_fails_its_law(cli, registry, kind, cls, more, said, law):
    plugformer.register(kind, "part", cls)
    assert said in cli("train", *RUN, f"{kind}=part", *more, "out=run", status=2).err
    assert not Path("run", "run.json").exists()
    found = checks(f"{kind}=part", "architecture=decoder_only", *more)
    check = next(check for check in found if check.law.name == law)
    with pytest.raises(LawBroken):
        check.run()


@pytest.mark.parametrize(("kind", "cls", "said"), [("norm", RunningScale, "saving"), ("block", SecondModel, "cache")])
def test_a_sweep_refuses_them_before_any_arm_trains(cli, registry, kind, cls, said):
    plugformer.register(kind, "part", cls)
    assert said in cli("ablate", *RUN, f"{kind}=part", "depth=1,2", "out=sweep", status=2).err
    assert not list(Path().rglob("result.json"))


@pytest.mark.parametrize(
    ("kind", "cls", "more", "said"),
    [("norm", RunningScale, [], "saving would lose"), ("attention", Halves, ["positional=alibi"], "heads at a time")],
)
def test_an_encoder_is_tried_too(registry, kind, cls, more, said):
    plugformer.register(kind, "part", cls)
    with pytest.raises(plugformer.ConfigError, match=said):
        probe(job("task=mlm", "train.length=16", f"{kind}=part", *more))


@pytest.mark.parametrize(
    ("kind", "cls", "more"),
    [
        ("norm", RunningScale, ["norm.held=buffer"]),
        ("norm", KeepsNotes, []),
        ("norm", KeepsNotes, ["feedforward=moe", "positional=t5"]),
        ("norm", OwnNoise, []),
        ("norm", WeightNormed, []),
        ("attention", Halves, []),
        ("attention", Quantised, ["depth=4"]),
    ],
)
def test_sound_parts_of_those_sorts_are_accepted(cli, registry, kind, cls, more):
    plugformer.register(kind, "part", cls)
    assert "val_loss" in cli("train", *RUN, f"{kind}=part", *more).out


def test_a_schedule_that_falls_below_zero_is_refused_before_training(cli, registry):
    class Falls(plugformer.Schedule):
        def factor(self, step, steps, warmup):
            return 0.3 - 0.1 * step  # -6e-17 at step 3

    plugformer.register("schedule", "part", Falls)
    assert "at step 4 of 5" in cli("train", *RUN, "schedule=part", "train.steps=5", "out=run", status=2).err
    assert not Path("run", "run.json").exists()
    assert "val_loss" in cli("train", *RUN, "schedule=part", "train.steps=4").out


@pytest.mark.parametrize(
    ("make", "said"), [(torch.optim.AdamW, "must return a list"), (lambda p: [torch.optim.LBFGS(p)], "needs a closure")]
)
def test_an_optimizer_that_a_run_cannot_step_is_refused(cli, registry, make, said):
    class Part(plugformer.Optimizer):
        default_lr = 1e-3

        def create(self, parameters, lr):
            return make([*parameters.hidden, *parameters.outer, *parameters.vectors])

    plugformer.register("optimizer", "part", Part)
    assert said in cli("train", *RUN, "optimizer=part", "out=run", status=2).err
    assert not Path("run", "run.json").exists()


def test_a_parts_own_dropout_is_not_taken_for_lost_state(registry):
    class Drops(nn.Sequential):
        def __init__(self):
            super().__init__(nn.Tanh(), nn.Dropout(0.5))

    plugformer.register("activation", "part", Drops)
    assert next(check for check in checks("activation=part") if check.law.name == "saving").run() is None


def test_state_that_a_backward_pass_changes_fails_the_run_and_check(cli, registry):
    class Follows(nn.Module):
        gain = 1.0

        def forward(self, x):
            if x.requires_grad:
                x.register_hook(lambda gradient: setattr(self, "gain", 1.1 * self.gain))
            return x.tanh() * self.gain

    plugformer.register("norm", "part", Follows)
    assert "loads as another model" in cli("train", *RUN, "norm=part", status=2).err
    with pytest.raises(LawBroken, match="loads as another model"):
        next(check for check in checks("norm=part") if check.law.name == "training").run()


def test_state_that_acts_only_after_many_steps_fails_the_run_when_it_is_saved(cli, registry):
    plugformer.register("norm", "part", Counts)
    printed = cli("train", *RUN, "norm=part", "norm.start=5", "train.steps=6", "out=run", status=2).err
    assert "loads as another model" in printed and not Path("run", "result.json").exists()


LOOKS_AHEAD = {
    "prefix LM": lambda q, k: (k <= q) | (k < 4),
    "long prefix": lambda q, k: (k <= q) | (k < 2000),
    "prefix and window": lambda q, k: (k <= q) & (q - k < 8) | (q < 4) & (k < 4),
    "lookahead": lambda q, k: k <= q + 1,
    "window with a short lookahead": lambda q, k: (k <= q + 2) & (q - k < 8),
    "window with a long lookahead": lambda q, k: (k <= q + 8) & (q - k < 3),
    "whole blocks": lambda q, k: k // 4 <= q // 4,
    "reversed": lambda q, k: k >= q,
}
LEFT_TO_THE_MASK = {
    "everything": lambda q, k: q + k >= 0,
    "window": lambda q, k: (q - k).abs() < 3,
    "blocks": lambda q, k: q // 4 == k // 4,
    "causal already": lambda q, k: (k <= q) & (q - k < 3),
    "one-sided window": lambda q, k: q - k < 3,
    "wide one-sided window": lambda q, k: q - k < 4096,
    "one-sided dilation": lambda q, k: (q - k < 7) & ((q - k) % 2 == 0),
    "sinks": lambda q, k: ((q - k).abs() < 3) | (k < 2),
    "sinks and a causal window": lambda q, k: (k <= q) & (q - k < 3) | (k < 2),
    "every other key": lambda q, k: k % 2 == 0,
    "Sparse Transformer": lambda q, k: (q // 4 == k // 4) | (k % 4 == 3),
    "table": lambda q, k: torch.eye(40, dtype=torch.bool)[q, k],
}


@pytest.mark.parametrize("name", LOOKS_AHEAD)
def test_a_pattern_that_singles_out_later_keys_needs_an_encoder(registry, name):
    plugformer.register("pattern", "part", pattern(LOOKS_AHEAD[name]))
    small("pattern=part", "architecture=encoder_only")
    small("encoder.pattern=part", "architecture=encoder_decoder")
    with pytest.raises(plugformer.PluginError, match="see the later key"):
        small("layers.1.pattern=part")


def test_a_checkpoint_that_was_trained_under_the_cut_still_opens(registry, tmp_path):
    plugformer.register("pattern", "part", part := pattern(lambda q, k: k <= q))
    plugformer.save(model := small("pattern=part").eval(), tmp_path / "model")
    part.allows = lambda self, query, key: (key <= query) | (key < 4)
    assert torch.equal(plugformer.load(tmp_path / "model")(tokens(1, 12)).logits, model(tokens(1, 12)).logits)


def test_a_prefix_that_global_mask_marks_is_refused_too(registry):
    class Marked(pattern(lambda q, k: k <= q)):
        def allows_marked(self, query, key, query_marked, key_marked):
            return (key <= query) | key_marked

    plugformer.register("pattern", "part", Marked)
    with pytest.raises(plugformer.PluginError, match="lets query 0 see the later key 1"):
        small("pattern=part")


@pytest.mark.parametrize("name", LEFT_TO_THE_MASK)
def test_any_other_pattern_is_cut_by_the_causal_mask(registry, name):
    plugformer.register("pattern", "part", pattern(rule := LEFT_TO_THE_MASK[name]))
    weights = small("pattern=part")(tokens(1, 12), attention_weights=True).attention_weights
    query, key = torch.arange(12)[:, None], torch.arange(12)
    assert torch.equal(weights["decoder.layers.0.attention"][0, 0] > 0, rule(query, key) & (key <= query))
