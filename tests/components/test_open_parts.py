"""Formulas of the parts that no transformers family checks, and their costs, compilation and refusals."""

import math

import pytest
import torch
import torch.nn.functional as F

import plugformer
from plugformer.analysis.costs import costs
from plugformer.analysis.flop_check import doubts_about_flops
from plugformer.blueprint import plan_model
from plugformer.composition.config import configure
from plugformer.training.loop import train
from support import SMALL, assert_close, gradients_of, small, tokens
from support.runs import job

PARTS = [
    "attention=gated_delta attention.group_size=2 attention.value_dim=6",
    "attention=mamba2 attention.groups=2 attention.state_dim=12",
    "attention=gla attention.value_dim=6 layers.1.attention=kimi_delta",
    "attention=short_conv feedforward=none",
    "attention=differential attention.kv_heads=2 modifiers.output_gate=true",
    "attention=mla attention.query_latent_dim=12 attention.value_dim=6",
    "feedforward=moe feedforward.shared=1 feedforward.shared_gate=true feedforward.bias=true",
]


@pytest.mark.parametrize("kv_heads", [4, 2])
def test_differential_attention_is_the_papers(kv_heads):
    model, seen = small("attention=differential", f"attention.kv_heads={kv_heads}", "positional=none"), []
    layer = model.decoder.layers[1].attention
    layer.register_forward_hook(lambda _, given, out: seen.extend([given[0][0], out[0]]))
    model(tokens(1, 7))
    (x, out), (a1, b1, a2, b2), first = seen, layer.lambdas, 0.8 - 0.6 * math.exp(-0.3)
    queries, keys, values = layer.query(x).split(8, 1), layer.key(x).split(8, 1), layer.value(x).split(16, 1)
    future, heads = torch.full((7, 7), -torch.inf).triu(1), []
    for pair in range(2):
        own = pair * kv_heads // 4
        one, two = ((queries[2 * pair + i] @ keys[2 * own + i].T / 8**0.5 + future).softmax(1) for i in range(2))
        mixed = (one - ((a1 @ b1).exp() - (a2 @ b2).exp() + first) * two) @ values[own]
        heads.append((1 - first) * F.rms_norm(mixed, (16,), layer.pair_norm.weight, 1e-5))
    assert_close(out, layer.out(torch.cat(heads, 1)))


def test_the_cap_and_the_z_loss_reach_the_loss():
    ids = tokens(2, 9)
    targets = ids.masked_fill(torch.arange(9) > 5, plugformer.IGNORED)
    logits = 2 * (small()(ids).logits / 2).tanh()
    expected = F.cross_entropy(logits[:, :6].flatten(0, 1), ids[:, :6].flatten(), reduction="sum")
    assert_close(small("head.cap=2")(ids).logits, logits)
    assert_close(small("head.cap=2")(ids, targets=targets).loss, expected)
    out = small("head.cap=2", "head.z_loss=0.1")(ids, targets=targets)
    assert_close(out.loss, expected)
    assert_close(out.aux_loss, 0.1 * logits[:, :6].exp().sum(-1).log().square().mean())


def test_the_z_loss_is_trained_on_and_not_reported(tmp_path):
    plain, held = (
        train(job("task=copy", "train.steps=3", f"head.z_loss={z}"), tmp_path / str(z))["curve"] for z in (0, 1)
    )
    assert held[0][1] == pytest.approx(plain[0][1]) and held[2][1] != pytest.approx(plain[2][1])


@pytest.mark.parametrize("block", ["pre_norm", "post_norm", "parallel", "sandwich", "output_norm"])
def test_without_a_feedforward_layer_no_weight_of_one_is_left(block):
    names = [name for name, _ in small("feedforward=none", f"block={block}").named_parameters()]
    assert names and not [name for name in names if "feedforward" in name]


def test_swaps_keep_the_norm_weights_that_did_the_same_job(tmp_path):
    plugformer.save(
        grouped := small("attention=gqa", "block=sandwich", "modifiers.qk_norm_across_heads=true"), tmp_path
    )
    assert_close(plugformer.load(tmp_path, "attention=mha")(tokens(1, 9)).logits, grouped(tokens(1, 9)).logits)
    transfer = plugformer.load(tmp_path, "block=output_norm").transfer
    assert not transfer.new and {name.split(".")[3] for name in transfer.dropped} == {"norms"}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("feedforward=none activation=gelu", "activation=gelu would do nothing: feedforward=none"),
        ("attention=differential heads=1", "heads=1 must be even"),
        ("attention=differential attention.kv_heads=1", "kv_heads=1 must be even"),
        ("attention=mamba2 attention.groups=3", "groups=3 does not divide"),
        ("attention=mamba2 attention.min_step=2 attention.max_step=1", "must be above"),
        ("attention=gated_delta positional=rope", "uses no positional rotation"),
        ("attention=mla modifiers.qk_norm_across_heads=true", "does not allow"),
        ("head.transform_bias=false", "would do nothing"),
    ],
)
def test_refusals(overrides, message):
    with pytest.raises(plugformer.ConfigError, match=message):
        small(*overrides.split())


@pytest.mark.parametrize("overrides", PARTS)
def test_flops_and_state_are_those_measured(overrides):
    blueprint = plan_model(configure([*SMALL, *overrides.split()]), None)
    assert list(doubts_about_flops(blueprint, 16)) == []
    model = blueprint.create()
    assert costs(model, 16).cache_bytes == model.new_cache(1, 16).nbytes


def test_a_linear_time_mixer_costs_the_same_at_any_length():
    model = small("attention=gated_delta", "feedforward=none", "depth=1")
    matrices, taps, state = 5 * 32 * 32 + 2 * 32 * 4 + 32 * 50, 3 * 32 * 4, 4 * 8 * 8
    for length in (8, 8000):
        assert costs(model, length).flops_per_token == 2 * (matrices + taps + 3 * state)
        assert costs(model, length).cache_bytes == 4 * (state + 3 * 32 * 3)


@pytest.mark.slow
def test_a_hybrid_with_experts_compiles_whole_and_not_again_for_each_length(device):
    model, graphs = small("attention=gated_delta", "layers.1.attention=mamba2", "feedforward=moe").to(device), []

    def counting(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    compiled = torch.compile(model.train(), backend=counting, fullgraph=True)
    for length in (70, 140, 201, 333):
        ids = tokens(2, length).to(device)
        outputs = [each(ids) for each in (compiled, model)]
        assert_close(*(out.logits for out in outputs), 1e-4)
        assert_close(*(gradients_of(out.logits.square().mean() + out.aux_loss, model) for out in outputs), 1e-4)
    assert len(graphs) == 2
