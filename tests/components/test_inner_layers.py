"""A block's inner layers, against a plain stack that is given the chosen tokens alone; and loops over a range."""

import copy
import json

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import plugformer
from plugformer.analysis.costs import costs
from plugformer.analysis.flop_check import doubts_about_flops
from plugformer.components.generation.steps import replayable
from plugformer.conformance import composition_checks
from plugformer.training.compile_rule import Runs, decide
from plugformer.training.devices.activation_checkpointing import recompute_layers
from plugformer.training.optimisation.parameters import sort_parameters
from plugformer.verify.in_model import comparing_kernels
from plugformer.verify.stepping_aside import Referee
from support import assert_close, gradients_of, small, tokens
from support.kit import assert_laws_hold
from support.runs import job

WINDOW = ("pattern=local", "pattern.window=2")


class Multiples(plugformer.Block):
    """Inner layers on the tokens whose id is a multiple of `of`, or with no `only` if that is 0."""

    def __init__(self, blocks, *, of: int = 3, layers: int = 2, times: int = 1, runs: int = 1, share: float = 1.0):
        super().__init__()
        self.inner, self.of, self.times = blocks(layers, share=share, runs=runs), of, times

    def forward(self, x, context):
        for _ in range(self.times):
            x = context.run(self.inner, x, only=context.tokens % self.of == 0 if self.of else None)
        return x


class AfterSublayers(plugformer.Sublayers):
    def __init__(self, dim, attention, cross_attention, feedforward, norm, dropout, blocks):
        super().__init__(dim, attention, cross_attention, feedforward, norm, dropout)
        self.inner = blocks(1)

    def forward(self, x, context):
        return context.run(self.inner, super().forward(x, context), only=context.tokens % 2 == 0)

    def branch_ends(self):
        return [self.attention, self.feedforward]


@pytest.fixture(autouse=True)
def parts(registry):
    plugformer.register("block", "multiples", Multiples)
    plugformer.register("block", "after", AfterSublayers)


def with_plain_twin(*overrides, block=()):
    """A model of one such block, and a plain one whose layers have the inner layers' weights."""
    model, plain = small(*overrides, "depth=1", "block=multiples", *block).double(), small(*overrides).double()
    plain.load_state_dict({name.replace("layers.0.inner.", ""): t for name, t in model.state_dict().items()})
    return model, plain


def ragged():
    """Its rows choose some, none and all, and the first has a document with nothing chosen between two of one id."""
    x = tokens(3, 14)
    x[0, ::2], x[1], x[2] = 3 * (x[0, ::2] // 3), 1, 3 * (x[2] // 3)
    x[0, 5:7] = 1
    documents = torch.tensor([4] * 5 + [7] * 2 + [4] * 7).expand(3, -1)
    return x, torch.arange(14).expand(3, -1) % 6 != 2, documents


@pytest.mark.parametrize(
    "overrides",
    [
        (),
        ("attention=gqa", *WINDOW, "positional=t5", "modifiers.sinks=true"),
        ("attention=gated_delta", "positional=none", "feedforward=moe", "connections.canon=true"),
    ],
)
def test_the_chosen_tokens_of_each_document_pass_as_a_sequence_of_their_own(overrides):
    (model, plain), (x, mask, documents) = with_plain_twin(*overrides), ragged()
    hidden = model(x, mask, documents=documents).hidden
    expected = plain.decoder.final_norm(plain.embedding(x))
    for row in range(3):
        for start, stop in ((0, 5), (5, 7), (7, 14)):
            if columns := [c for c in range(start, stop) if mask[row, c] and x[row, c] % 3 == 0]:
                expected[row, columns] = plain(x[row, columns][None]).hidden[0]
    assert_close(hidden, expected, 1e-10)
    weights = torch.randn_like(hidden)
    assert_close(gradients_of((hidden * weights).sum(), model), gradients_of((expected * weights).sum(), plain), 1e-9)


def test_without_only_they_are_plain_layers_and_the_block_has_no_other_weights_or_cache():
    (model, plain), (x, mask, documents) = with_plain_twin(block=["block.of=0"]), ragged()
    given = {"documents": documents, "positions": tokens(3, 14)}
    assert_close(model(x, mask, **given).logits[mask], plain(x, mask, **given).logits[mask], 1e-12)
    assert costs(model, 20) == costs(plain, 20)
    assert model.new_cache(2, 20).nbytes == plain.new_cache(2, 20).nbytes


@torch.no_grad()
def test_chosen_tokens_keep_their_bidirectional_runs_and_a_capture_their_columns():
    (model, plain), x = with_plain_twin(), torch.tensor([[3, 1, 6, 1, 9, 12, 1, 15]])
    columns, name = [0, 2, 4, 5, 7], "layers.1.attention"
    expected = plain(x[:, columns], bidirectional=torch.tensor([[1, 1, 2, 2, 0]]), capture=f"decoder.{name}")
    runs = torch.tensor([[1, 1, 1, 0, 1, 1, 1, 0]])
    assert_close(model(x, bidirectional=runs).logits[:, columns], expected.logits, 1e-10)
    (captured,) = model(x, bidirectional=runs, capture=f"decoder.layers.0.inner.{name}").captured.values()
    assert_close(captured[:, columns], expected.captured[f"decoder.{name}"], 1e-10)


def test_the_callers_positions_close_up_over_the_tokens_that_are_left_out():
    (model, plain), x = with_plain_twin(), torch.tensor([[3, 1, 6, 1, 1, 9]])
    positions = torch.tensor([[5, 6, 7, 8, 20, 21]])
    expected = plain(x[:, [0, 2, 5]], positions=torch.tensor([[5, 6, 18]])).logits
    assert_close(model(x, positions=positions).logits[:, [0, 2, 5]], expected, 1e-10)
    cache = model.new_cache(1, 6)
    steps = [model(x[:, [i]], positions=positions[:, [i]], cache=cache).logits for i in range(6)]
    assert_close(torch.cat(steps, 1)[:, [0, 2, 5]], expected, 1e-10)


@pytest.mark.parametrize(
    "overrides",
    [
        ("block=after", *WINDOW, "modifiers.sinks=true", "loops=2", "prelude=1"),
        ("block=multiples", "block.times=2", "block.runs=2", "depth=1", "attention=mamba2", "positional=none"),
        ("block=multiples", "block.layers=1", "architecture=encoder_decoder", "pattern=longformer", "pattern.window=2"),
    ],
)
def test_they_obey_the_laws(overrides, device):
    found = composition_checks(*overrides, device=device, thorough=False)
    assert_laws_hold(
        [check for check in found if check.law.name in ("causality", "cache", "padding", "gradients", "moving")]
    )


@torch.no_grad()
@pytest.mark.parametrize("overrides", [(), WINDOW])
def test_a_cache_is_copied_and_rewound_with_its_inner_ones(overrides):
    model, x = small("block=multiples", *overrides), tokens(2, 20)
    expected, cache = model(x).logits, model.new_cache(2, 20)
    model(x[:, :8], cache=cache)
    cache.save_point()
    twin = copy.deepcopy(cache)
    model(3 * tokens(2, 9).clamp(max=16), cache=cache)
    assert cache.rewind(10)
    assert cache.length == 8
    for each in (cache, twin):
        assert_close(model(x[:, 8:], cache=each).logits, expected[:, 8:])


@torch.no_grad()
def test_generation_steps_aside_from_replay_and_skips_the_layers_at_other_tokens():
    model, x = small("block=multiples"), tokens(1, 24)
    assert not replayable(model)
    expected, calls = model(x).logits[:, 1:], []
    model.decoder.layers[0].inner.register_forward_hook(lambda *_: calls.append(1))
    with model.open_session(x[:, :1], 24) as session:
        assert_close(torch.stack([session.extend(token) for token in x[:, 1:].unbind(1)], 1), expected)
    assert len(calls) == 1 + int((x[:, 1:] % 3 == 0).sum())


def test_a_second_run_is_refused_through_the_cache_unless_it_is_declared():
    model = small("block=multiples", "block.times=2")
    model(tokens(1, 4))
    with pytest.raises(plugformer.PluginError, match=r"layers.0.inner runs 2 times .* blocks\(2, runs=2\)"):
        model(tokens(1, 4), cache=model.new_cache(1, 4))


def test_every_weight_gets_a_gradient_of_zero_where_nothing_is_chosen():
    model = small("block=multiples", "feedforward=moe")
    out = model(torch.ones(2, 5, dtype=torch.long))
    (out.logits.sum() + out.aux_loss).backward()
    assert all(not weight.grad.any() for weight in model.decoder.layers.parameters())


@pytest.mark.parametrize("how", ["recomputed", pytest.param("compiled", marks=pytest.mark.slow)])
def test_recomputed_compiled_and_watched_passes_equal_the_plain_one(how):
    model, (x, mask, documents) = small("block=after", "depth=1"), ragged()

    def results(forward, **more):
        logits = forward(x, mask, documents=documents, **more).logits[mask]
        return torch.cat([logits.flatten(), gradients_of(logits.square().mean(), model)])

    expected = results(model)
    assert_close(results(model, attention_weights=True), expected)
    assert (
        model(x, attention_weights=True).attention_weights["decoder.layers.0.inner.layers.0.attention"].shape[2] == 14
    )
    if how == "recomputed":
        recompute_layers(model)
    else:
        torch.compiler.reset()
    forward = model if how == "recomputed" else torch.compile(model, fullgraph=True, backend="eager")
    assert_close(results(forward), expected)


def test_compile_auto_steps_aside_where_it_would_otherwise_pay():
    decision = decide([Runs(job("task=copy", "block=multiples", "train.steps=1000000"), [])])
    assert not decision.compiles
    assert "inner layers on every token" in decision.note


def test_the_work_and_the_counted_flops_follow_the_share():
    model = small("block=multiples", "block.of=8", "block.share=0.125", "depth=1", "backend=reference")
    plain, head = small("backend=reference"), 2 * 32 * 50

    def measured(model, x):
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None), FlopCounterMode(display=False) as counter:
            model(x, headless=True)
        return counter.get_total_flops()

    assert measured(model, torch.arange(48)[None]) == measured(plain, tokens(1, 6))
    assert costs(model, 48).flops_per_token - head == round((costs(plain, 6).flops_per_token - head) / 8)


@pytest.mark.parametrize(
    ("overrides", "refusal"),
    [(["block.of=8"], r"blocks\(n, share="), (["block.of=0", "block.times=2"], r"blocks\(n, runs=")],
)
def test_flops_that_a_trial_contradicts_are_refused(overrides, refusal):
    with pytest.raises(plugformer.ConfigError, match=refusal):
        list(doubts_about_flops(job("task=copy", "block=multiples", *overrides).blueprint, 64))


def test_a_declared_share_that_a_trial_contradicts_is_noted():
    blueprint = job("task=copy", "block=multiples", "block.of=1", "block.share=0.25").blueprint
    (note,) = doubts_about_flops(blueprint, 64)
    assert "gets 100% of the tokens" in note
    assert "25%" in note


def test_describe_shows_them(cli):
    command = ("describe", "dim=32", "depth=2", "layers.1.block=multiples", "layers.1.block.share=0.25")
    assert "layer 1: inner of depth 2, counted on 25% of the tokens" in cli(*command).out
    facts = json.loads(cli(*command, "--json").out)
    inner = [f"decoder.layers.1.inner.layers.{index}.attention" for index in range(2)]
    assert list(facts["kernels"]) == ["decoder.layers.0.attention", *inner]


def test_mup_muon_and_the_kernel_check_reach_them():
    base = ("parametrization=completep", "parametrization.base_dim=16", "parametrization.base_heads=4")
    model = small("block=after", "attention.scale=0.5", *base, "parametrization.base_depth=1")
    own, inner = "decoder.layers.1", "decoder.layers.1.inner.layers.0"
    for found in (
        model.construction.weight_growth,
        {"/".join(k[::-1]): v for k, v in model.construction.multipliers.items()},
    ):
        inside = {name.removeprefix(inner): value for name, value in found.items() if name.startswith(inner)}
        assert inside
        assert inside == {k.removeprefix(own): v for k, v in found.items() if k.startswith(own) and inner not in k}
    assert any(model.get_parameter(f"{inner}.attention.query.weight") is p for p in sort_parameters(model).hidden)

    model, passed = small("block=multiples"), set()
    for x in (torch.ones(2, 9, dtype=torch.long), tokens(2, 9)):
        with torch.no_grad(), comparing_kernels(model, Referee("float32", True, False, passed)):
            model(x)
    assert "backend=flash" in passed


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda block, x, context: context.run(block.inner, x, only=context.tokens), "torch.int64 .* takes booleans"),
        (lambda block, x, context: context.run(block.inner, x, only=x > 0), r"\[1, 4, 32\]. It takes booleans"),
        (lambda block, x, context: context.run(block.inner, x[:, :2]), r"\[1, 2, 32\], and not"),
        (lambda block, x, context: block.inner(x, context), r"called directly. Write context.run\("),
        (lambda block, x, context: context.run(block.inner.layers, x), "ModuleList that its own `blocks` did not"),
    ],
)
def test_a_wrong_call_is_refused(call, message, monkeypatch):
    monkeypatch.setattr(Multiples, "forward", call)
    with pytest.raises(plugformer.PluginError, match=message):
        small("block=multiples")(tokens(1, 4))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("block=multiples block.layers=0", r"asks for blocks\(0,"),
        ("block=multiples block.share=2", "a share above 0 and up to 1"),
        ("loops=2 prelude=1 coda=1", "leave none of the decoder's 2 layers"),
        ("prelude=1", "would do nothing: no layer is looped"),
    ],
)
def test_a_wrong_composition_is_refused(overrides, message):
    with pytest.raises(plugformer.ConfigError, match=message):
        small(*overrides.split())


@torch.no_grad()
def test_a_loop_over_a_range_equals_a_deeper_stack_with_repeated_weights(tmp_path, cli):
    keys = ("depth=4", "loops=3", "prelude=1", "coda=1")
    looped, deep, x = small(*keys), small("depth=8"), tokens(2, 9)
    order = [0, 1, 2, 1, 2, 1, 2, 3]
    deep.load_state_dict(looped.state_dict(), strict=False)
    for layer, index in zip(deep.decoder.layers, order, strict=True):
        layer.load_state_dict(looped.decoder.layers[index].state_dict())
    plugformer.save(looped, tmp_path / "saved")
    loaded = plugformer.load(tmp_path / "saved")
    cache = loaded.new_cache(2, 9)
    assert_close(torch.cat([loaded(chunk, cache=cache).logits for chunk in x.split(4, 1)], 1), deep(x).logits)
    for name in ("flops_per_token", "cache_bytes"):
        assert getattr(costs(looped, 9), name) == getattr(costs(deep, 9), name)
    assert "4 layers, of which 1 to 2 run 3 times" in cli("describe", *keys).out
    assert_close(small(*keys, "loops=1")(x).logits, small("depth=4")(x).logits)


class LateBranches(Multiples):
    def __init__(self, blocks):
        super().__init__(blocks)
        self.residual_branches = ("inner",)


def test_branches_that_are_named_too_late_for_a_join_are_refused():
    plugformer.register("block", "late_branches", LateBranches)
    assert small("block=late_branches", "connections.canon=true")(tokens(1, 4)).logits.isfinite().all()
    with pytest.raises(plugformer.PluginError, match="Set it on the class"):
        small("block=late_branches", "connections.branch_scale.factor=0.5")
