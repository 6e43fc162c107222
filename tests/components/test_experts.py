"""The mixture of experts against its formula, one token at a time."""

import json

import pytest
import torch
import torch.nn.functional as F

import plugformer
from plugformer.analysis.costs import costs
from plugformer.components.experts import moe
from plugformer.training.loop import train
from support import SMALL, assert_close, gradients_of, small, tokens
from support.runs import TINY, job, weights

MOE = ("feedforward=moe", "depth=1")


def watched(model, *inputs, **named):
    """The layer, its input and its output, and the model's."""
    layer, seen = model.decoder.layers[0].feedforward, []
    with layer.register_forward_hook(lambda _, given, out: seen.extend([given[0], out])):
        out = model(*inputs, **named)
    return layer, *seen, out


def options(**given):
    return [f"feedforward.{name}={value}" for name, value in given.items()]


def by_formula(layer, x, routing="softmax", active=2, renormalize=True, scale=1, groups=1, active_groups=1, **_):
    def project(linear, expert, x):
        return linear.weight[expert] @ x + (0 if linear.bias is None else linear.bias.view(8, -1)[expert])

    scores = layer.router(x).softmax(0) if routing == "softmax" else layer.router(x).sigmoid()
    merit = (scores if layer.choice_bias is None else scores + layer.choice_bias).tolist()
    teams = [range(start, start + 8 // groups) for start in range(0, 8, 8 // groups)]
    teams = sorted(teams, key=lambda team: -sum(sorted(merit[e] for e in team)[-2:]))[:active_groups]
    chosen = sorted((e for team in teams for e in team), key=lambda e: -merit[e])[:active]
    total, experts = sum(scores[e] for e in chosen) if renormalize else 1, layer.experts
    latent = x if layer.compress is None else layer.compress(x)
    hidden = {e: F.silu(project(experts.gate, e, latent)) * project(experts.up, e, latent) for e in chosen}
    out = sum(scale * scores[e] / total * project(experts.down, e, hidden[e]) for e in chosen)
    out = out if layer.expand is None else layer.expand(out)
    gate = 1 if layer.shared_gate is None else layer.shared_gate(x).sigmoid()
    return out if layer.shared is None else out + gate * layer.shared(x)


@pytest.mark.parametrize(
    "given",
    [
        {},
        {"active": 3, "renormalize": False, "bias": True, "router_bias": True},
        {"routing": "sigmoid", "groups": 4, "active_groups": 2, "active": 3, "scale": 2.5, "bias_rate": 0.1},
        {"shared": 2, "shared_hidden": 5, "shared_gate": True},
        {"latent_dim": 6, "shared": 1, "bias": True, "expert_bias": False},
    ],
    ids=str,
)
def test_outputs_and_gradients_follow_the_formula(given, device):
    model = small(*MOE, *options(**given)).to(device)
    if (bias := model.decoder.layers[0].feedforward.choice_bias) is not None:
        bias.normal_(std=0.3)
    layer, x, out, _ = watched(model, tokens(2, 9).to(device))
    expected = torch.stack([by_formula(layer, token, **given) for token in x.flatten(0, 1)]).view_as(out)
    assert_close(out, expected)
    assert_close(gradients_of(out.square().sum(), layer), gradients_of(expected.square().sum(), layer))


def test_a_gpus_way_of_summing_the_experts_equals_a_cpus():
    class Elsewhere(torch.Tensor):
        is_cpu = False

    rows, order = torch.randn(12, 5), torch.randperm(12)
    expected = torch.stack([rows[order // 3 == token].sum(0) for token in range(4)])
    for given in (rows, rows.as_subclass(Elsewhere)):
        assert_close(moe._summed_by_token(given, order, 3).as_subclass(torch.Tensor), expected)


def test_no_token_is_dropped_when_all_go_to_the_same_experts():
    model = small(*MOE, *options(bias_rate=0.1))
    model.decoder.layers[0].feedforward.choice_bias[5:7] = 9
    layer, x, out, _ = watched(model, tokens(1, 40))
    assert_close(out[0], torch.stack([by_formula(layer, token) for token in x[0]]))


def test_one_active_expert_leaves_the_router_a_gradient_from_the_task():
    model = small(*MOE, *options(active=1, balance=0))
    out = model(tokens(1, 9))
    assert out.aux_loss is None
    assert gradients_of(out.logits.square().sum(), model.decoder.layers[0].feedforward.router).abs().max() > 1e-3


@pytest.mark.parametrize("over", ["row", "batch"])
def test_the_balancing_loss_is_switchs_over_the_real_tokens(over):
    def switch(x):
        scores = layer.router(x).softmax(-1)
        return 0.3 * 8 * (scores.topk(2).indices.flatten().bincount(minlength=8) / (2 * len(x)) * scores.mean(0)).sum()

    mask = torch.arange(12) < torch.tensor([[12], [4]])
    layer, x, _, out = watched(small(*MOE, *options(balance=0.3, balance_over=over)), tokens(2, 12), mask)
    assert_close(out.aux_loss, switch(x[mask]) if over == "batch" else (12 * switch(x[0]) + 4 * switch(x[1, :4])) / 16)


def test_rows_count_by_their_targets_so_that_a_batch_may_be_cut_anywhere():
    model, ids = small(*MOE), tokens(2, 12)
    targets = ids.masked_fill(torch.arange(12) >= torch.tensor([[2], [9]]), plugformer.IGNORED)
    first, second = (model(ids[row : row + 1], targets=targets[row : row + 1]).aux_loss for row in range(2))
    assert_close(model(ids, targets=targets).aux_loss, (2 * first + 9 * second) / 11)


def test_under_a_head_that_pools_each_row_counts_once():
    model, ids, mask = small(*MOE, "head=pooled"), tokens(2, 12), torch.arange(12) < torch.tensor([[12], [4]])
    assert_close(model(ids, mask).aux_loss, (model(ids[:1]).aux_loss + model(ids[1:, :4]).aux_loss) / 2)


def test_the_bias_stays_exact_in_a_bfloat16_model_and_its_checkpoint(tmp_path):
    model = small(*MOE, *options(bias_rate=0.001))
    exact = model.decoder.layers[0].feedforward.choice_bias.normal_().clone()
    plugformer.save(model.bfloat16(), tmp_path)
    loaded = plugformer.load(tmp_path, "modifiers.output_gate=true")
    assert torch.equal(loaded.decoder.layers[0].feedforward.choice_bias, exact)
    assert loaded(tokens(1, 5)).logits.dtype == torch.bfloat16


@pytest.mark.parametrize(("preset", "other"), [("gemma2", "moe"), ("mixtral", "mlp")])
def test_a_swap_between_the_mlp_and_experts_keeps_a_presets_width(preset, other):
    before, after = (costs(plugformer.build(*SMALL, f"model={preset}", *o), 8) for o in ([], [f"feedforward={other}"]))
    assert abs(after.active_parameters - before.active_parameters) == 2 * 32 * 8  # the routers


def test_the_bias_moves_against_the_load_of_the_real_tokens():
    model = small(*MOE, *options(bias_rate=0.25)).train()
    layer, x, _, out = watched(model, tokens(1, 12), torch.arange(12) < 10)
    load = layer.router(x[0, :10]).topk(2).indices.flatten().bincount(minlength=8)
    ((owner, counts),) = out.counts
    figures = owner.after_update(counts)
    assert layer.choice_bias.tolist() == [0.25 if count < 2.5 else -0.25 for count in load]
    assert [float(figures[name]) for name in ("min_load", "max_load")] == pytest.approx(
        [int(load.min()) / 2.5, int(load.max()) / 2.5]
    )


def test_either_way_of_balancing_evens_the_load_in_the_log(tmp_path):
    def busiest(name, **given):
        run = ["dim=32", "train.steps=80", "train.length=32", "data.validation=0.005", "train.lr=0.02"]
        train(job(*MOE, *run, *options(**given)), tmp_path / name)
        records = map(json.loads, (tmp_path / name / "metrics.jsonl").read_text().splitlines())
        loads = [record["decoder.layers.0.feedforward/max_load"] for record in records if "loss" in record]
        return sum(loads[-20:]) / 20

    free = busiest("free", balance=0)
    assert busiest("loss", balance=0.1) < 0.75 * free and busiest("bias", balance=0, bias_rate=0.01) < 0.75 * free


def test_train_shows_the_load_and_the_active_parameters(cli):
    printed = cli("train", *TINY, "task=copy", "train.steps=2", "feedforward=moe", "out=run").out
    assert "active)" in printed and "max_load" in printed
    assert "decoder.layers.0.feedforward.experts.up.weight" in weights("run")


def test_a_token_passes_as_many_weights_as_in_the_mlp():
    dense, sparse = (costs(plugformer.build(*SMALL, *o), 8) for o in ([], ["feedforward=moe"]))
    router = 2 * 32 * 8
    assert sparse.active_parameters == dense.parameters + router == dense.active_parameters + router
    assert sparse.parameters == sparse.active_parameters + 2 * 6 * 3 * 32 * 44
    assert sparse.flops_per_token == dense.flops_per_token + 2 * router


def test_each_expert_is_drawn_as_a_matrix_of_its_own():
    experts = plugformer.build("dim=256", *MOE, "feedforward.hidden=64").decoder.layers[0].feedforward.experts
    assert experts.up.weight.std((1, 2)).tolist() == pytest.approx([256**-0.5] * 8, rel=0.03)
    assert experts.down.weight.std((1, 2)).tolist() == pytest.approx([64**-0.5] * 8, rel=0.03)
    assert not torch.equal(*experts.up.weight[:2])


def test_a_trained_mlp_is_copied_to_experts_of_its_width_and_computes_the_same(tmp_path):
    plugformer.save(dense := small("feedforward.bias=true"), tmp_path)
    sparse = plugformer.load(tmp_path, "feedforward=moe", "feedforward.hidden=88")
    assert [name.split(".")[-2] for name in sparse.transfer.new] == ["router"] * 2
    assert_close(sparse(tokens(2, 9)).logits, dense(tokens(2, 9)).logits)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"active": 9}, "active=9 is above feedforward.experts=8"),
        ({"groups": 3}, "groups=3 does not divide"),
        ({"groups": 4}, "groups=4 needs feedforward.active_groups"),
        ({"groups": 4, "active_groups": 1, "active": 3}, "above the 2 experts"),
        ({"active_groups": 2}, "above feedforward.groups=1"),
        ({"shared_gate": True}, "would do nothing without feedforward.shared"),
        ({"ratio": 2, "hidden": 8}, "set the same thing"),
    ],
    ids=str,
)
def test_refusals(given, message):
    with pytest.raises(plugformer.ConfigError, match=message):
        small(*MOE, *options(**given))
