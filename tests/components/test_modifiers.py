"""Choosing modifiers, and what they reach."""

import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import plugformer
from plugformer.conformance import LawBroken, checks
from plugformer.identity.runs import dotted
from support import SMALL, assert_close, gradients_of, small, tokens
from support.kit import assert_laws_hold, briefly

pytestmark = pytest.mark.usefixtures("ideas")


def names(model):
    return [[choice.name for choice in layer.modifiers] for stack in model.spec.stacks for layer in stack.layers]


def doubling(stage):
    """Registers `modifiers.double`, which doubles one stage's first channel, or every score."""

    def first_channel(self, tensor, *rest):
        return torch.cat([2 * tensor[..., :1], tensor[..., 1:]], -1)

    def scores(self, x, context):
        return plugformer.ScoreMod(lambda score, query, key: 2 * score)

    members = {f"modify_{stage}": scores if stage == "scores" else first_channel}
    plugformer.register("modifier", "double", type("Double", (plugformer.Modifier,), members))
    return "modifiers.double=true"


@torch.no_grad()
@pytest.mark.parametrize("stage", ["query", "key", "value", "scores", "output"])
def test_each_stage_equals_the_same_change_to_the_weights(stage, device):
    """With RoPE, this also shows that queries and keys are modified before they turn."""
    modified, plain = small("attention=gqa", doubling(stage)).to(device), small("attention=gqa").to(device)
    for attention in (layer.attention for layer in plain.decoder.layers):
        rows = {"scores": attention.query.weight, "output": attention.out.weight[:, ::8]}
        (rows[stage] if stage in rows else getattr(attention, stage).weight[::8]).mul_(2)
    x = tokens(2, 9).to(device)
    assert_close(modified(x).logits, plain(x).logits)


@pytest.mark.parametrize("stage", ["query", "scores", "output"])
def test_latent_attention_takes_those_that_leave_its_cache_alone(stage, thorough, device):
    doubling(stage)
    found = checks("modifier=double", "attention=mla", "architecture=decoder_only", "backend=flash", device=device)
    assert_laws_hold(found if thorough else briefly(found))


def test_clip_qkv_follows_its_formula_after_the_norm():
    clipping = ["modifiers.clip_qkv.limit=0.1", "modifiers.qk_norm_across_heads=true"]
    attention, seen = (model := small("positional=none", *clipping)).decoder.layers[0].attention, []
    with attention.register_forward_hook(lambda _, given, out: seen.extend([given[0], out])):
        model(tokens(2, 9))
    (x, out), norms = seen, attention.modifiers["qk_norm_across_heads"]
    projected = norms.query_norm(attention.query(x)), norms.key_norm(attention.key(x)), attention.value(x)
    q, k, v = (plugformer.split_heads(each.clamp(-0.1, 0.1), 4) for each in projected)
    expected = attention.out(plugformer.merge_heads(F.scaled_dot_product_attention(q, k, v, is_causal=True)))
    assert_close(out, expected)
    assert_close(gradients_of(out.sum(), attention), gradients_of(expected.sum(), attention))


def test_scopes_and_order():
    model = small(
        "depth=3",
        "modifiers.sinks=true",
        "layers.1.modifiers.sinks=false",
        "layers.2.modifiers.soft_cap.cap=3",
        "modifiers.forgetting=true",
    )
    assert names(model) == [["forgetting", "sinks"], ["forgetting"], ["soft_cap", "forgetting", "sinks"]]
    for overrides in (
        ["modifiers.soft_cap.cap=3", "modifiers.soft_cap=true"],
        ["modifiers.soft_cap=true", "modifiers.soft_cap.cap=3"],
    ):
        assert small(*overrides).decoder.layers[0].attention.modifiers["soft_cap"].cap == 3


@pytest.mark.parametrize(
    "overrides",
    [
        "modifiers.sinks=true layers.1.modifiers.sinks=false layers.0.modifiers.soft_cap.cap=3",
        "model=t5 decoder.modifiers.forgetting=true encoder.layers.1.modifiers.sinks=true decoder.loops=2",
        "depth=3 modifiers.soft_cap.cap=3 layers.1.modifiers.soft_cap.cap=4 layers.0.attention=lstm",
    ],
)
def test_a_checkpoint_keeps_them_where_they_were(overrides, tmp_path):
    plugformer.save(model := small(*overrides.split()), tmp_path)
    assert [(s.layers, s.loops) for s in plugformer.load(tmp_path).spec.stacks] == [
        (s.layers, s.loops) for s in model.spec.stacks
    ]


def test_one_is_added_to_a_checkpoint_or_taken_off_it(tmp_path):
    plugformer.save(small("modifiers.sinks=true"), tmp_path)
    model = plugformer.load(tmp_path, "modifiers.sinks=false", "modifiers.value_residual=true")
    assert names(model) == [["value_residual"]] * 2
    assert model.transfer.new == ("decoder.layers.1.attention.modifiers.value_residual.mix",)
    assert len(model.transfer.dropped) == 2


def test_a_model_without_them_is_stored_as_it_always_was():
    assert not {"modifiers", "loops"} & small("modifiers.sinks=false", "loops=1").spec.to_data().keys()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("modifiers.sinks=true attention=lstm", "modifiers.sinks=true would do nothing: attention=lstm"),
        ("modifiers.sink=true", "Did you mean 'sinks'"),
        ("modifier=sinks", "modifiers.sinks=true"),
        ("modifiers=sinks", "modifiers.sinks=true"),
        ("modifiers.soft_cap.limit=3", "no option 'limit'"),
        ("layers.5.modifiers.sinks=true", "the layers are 0 to 1"),
        ("modifiers.value_residual=true attention=mla", "changes the value, which attention=mla does not allow"),
        ("layers.1.modifiers.value_residual=true attention=kv_sharing", "no keys or values of their own"),
        ("modifiers.sinks=true attention=sigmoid", "needs a softmax's denominator"),
        ("loops=6000", "limit of 10,000"),
    ],
)
def test_refusals(overrides, message):
    with pytest.raises(plugformer.ConfigError, match=message):
        small(*overrides.split())(tokens(1, 3))


def test_an_attention_that_knows_nothing_of_them_takes_them_or_is_refused():
    class Older(plugformer.SoftmaxAttention):
        def forward(self, x, context):
            seen = context.recall(x, lambda y: self.project(y, context))
            query = context.rotate(plugformer.split_heads(self.query(x), 4))
            return self.out(plugformer.merge_heads(context.attend(query, seen["key"], seen["value"])))

    plugformer.register("attention", "older", Older)
    on = [f"modifiers.{name}=true" for name in ("soft_cap", "sinks", "forgetting", "value_residual")]
    assert_close(small("attention=older", *on)(tokens(1, 9)).logits, small(*on)(tokens(1, 9)).logits)
    with pytest.raises(plugformer.ConfigError, match=r'would do nothing to the query.*context.modify\("query"'):
        small("attention=older", doubling("query"))(tokens(1, 9))


def test_the_kit_fails_one_that_does_nothing():
    class Idle(plugformer.Modifier):
        def modify_value(self, value, x, context):
            return value

    plugformer.register("modifier", "idle", Idle)
    with pytest.raises(LawBroken, match="does not change"):
        checks("modifier=idle")[0]()


def test_describe_gives_each_layers_level(cli):
    overrides = "depth=5 layers.1.modifiers.soft_cap=true layers.2.modifiers.sinks=true layers.3.attention=cope"
    kernels = json.loads(cli("describe", *overrides.split(), "layers.4.attention=kv_sharing", "--json").out)["kernels"]
    assert [kernel["level"] for kernel in kernels.values()] == [
        "attend",
        "attend with score_mod",
        "attend with return_lse",
        "scores",
        "attend",
    ]
    assert "layer 1: soft_cap" in cli("describe", *overrides.split()).out


@pytest.mark.parametrize(
    ("dim", "level", "kernel"),
    [(32, "attend with return_lse", "flash: tiles, for return_lse"), (8192, *["unknown without real values"] * 2)],
)
def test_describe_never_guesses_the_kernel_of_a_layer_that_needs_real_values(cli, dim, level, kernel):
    class Reader(plugformer.SoftmaxAttention):
        def keys_and_values(self, x, context):
            return super().keys_and_values(x * float(x.detach().numpy().max()), context)

    plugformer.register("attention", "reader", Reader)
    printed = cli("describe", "depth=2", f"dim={dim}", "layers.0.attention=reader", "modifiers.sinks=true", "--json")
    first, second = json.loads(printed.out)["kernels"].values()
    assert (first["level"], first["kernel"], second["level"]) == (level, kernel, "attend with return_lse")


def test_a_sweep_gives_an_option_only_to_the_arm_that_has_the_modifier_on(cli):
    run = ("task=copy", "train.length=4", "train.steps=1", "seeds=1", "out=out", *SMALL[:3])
    cli("ablate", "modifiers.soft_cap=false,true", "modifiers.soft_cap.cap=3", *run)
    arms = json.loads(Path("out/sweep.json").read_text())["arms"]
    assert [arm["settings"].get("modifiers.soft_cap.cap") for arm in arms] == [None, 3]
    assert dotted({"decoder": {"modifiers": {"sinks": {}}}}) == {"decoder.modifiers.sinks": True}


class Twice(plugformer.SoftmaxAttention):
    def mix_values(self, query, key, value, context):
        return context.attend(query, key, value) - 0.5 * context.attend(-query, key, value)


class HeadNorm(plugformer.Modifier):
    def modify_output(self, out, lse, x, context):
        return torch.nn.functional.normalize(out, dim=-1)


def test_an_attention_that_attends_twice_has_its_one_result_modified_or_is_refused():
    class Combining(Twice):
        combines_outputs = True

        def keys_and_values(self, x, context):
            self.x = x
            return super().keys_and_values(x, context)

        def mix_values(self, query, key, value, context):
            return context.modify("output", super().mix_values(query, key, value, context), self.x)

    for kind, name, cls in (
        ("attention", "twice", Twice),
        ("attention", "combining", Combining),
        ("modifier", "unit", HeadNorm),
    ):
        plugformer.register(kind, name, cls)
    with pytest.raises(plugformer.ConfigError, match="attends more than once"):
        small("attention=twice", "modifiers.unit=true")(tokens(1, 5))
    sunk = [small(f"attention={name}", "modifiers.sinks=true")(tokens(1, 5)).logits for name in ("twice", "combining")]
    assert_close(*sunk)
    model, seen = small("attention=combining", "modifiers.unit=true", "modifiers.sinks=true"), []
    model.decoder.layers[0].attention.out.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs))
    model(tokens(1, 5))
    assert_close(seen[0].view(5, 4, 8).norm(dim=-1), torch.ones(5, 4))


class Halves(plugformer.SoftmaxAttention):
    """Attends with half of the heads at a time."""

    def __init__(self, dim, heads, *, reads: str = "nothing"):
        super().__init__(dim, heads)
        self.reads = reads

    def mix_values(self, query, key, value, context):
        outs = []
        for half in (slice(0, 2), slice(2, 4)):
            data = {"slope": torch.arange(4.0)[None, half, None]}
            rule = {"score_mod": lambda score, q, k: score - q[self.reads] * k["position"], "query_data": data}
            given = {} if self.reads == "nothing" else rule
            outs.append(context.attend(query[:, half], key[:, half], value[:, half], **given))
        return torch.cat(outs, 1)


@pytest.mark.parametrize(
    ("company", "said"),
    [
        ("positional=alibi", "the positional bias .ALiBi."),
        ("positional=t5", "the positional bias .T5Bias."),
        ("modifiers.sinks=true", "modifiers.sinks"),
        ("attention.reads=head", "its score_mod"),
    ],
)
def test_attending_with_some_of_the_heads_is_refused_where_a_heads_number_matters(company, said):
    plugformer.register("attention", "halves", Halves)
    with pytest.raises(plugformer.ConfigError, match=f"Halves .* 2 heads at a time and has 4, so {said}"):
        small("attention=halves", company)(tokens(1, 5))


def test_attending_with_some_of_the_heads_is_right_where_it_does_not():
    class Distance(plugformer.Positional):
        def bias(self, head, query, key):
            return -(query - key).abs().float()

    class ByHead(plugformer.Positional):
        def bias(self, head, query, key):
            return -(head * key).float()

    for name, cls in (("distance", Distance), ("by_head", ByHead)):
        plugformer.register("positional", name, cls)
    plugformer.register("attention", "halves", Halves)
    for halves, whole in (
        (["positional=distance"], "positional=distance"),
        (["positional=none", "attention.reads=slope"], "positional=by_head"),
    ):
        assert_close(small("attention=halves", *halves)(tokens(1, 5)).logits, small(whole)(tokens(1, 5)).logits)


def test_one_for_queries_and_keys_is_told_where_keys_are_borrowed(thorough):
    class Gains(plugformer.Modifier):
        def __init__(self, head_dim: int, owns_keys: bool):
            super().__init__()
            self.gains = torch.nn.ParameterList(torch.ones(head_dim) for _ in range(1 + owns_keys))

        def modify_query(self, query, x, context):
            return query * self.gains[0]

        def modify_key(self, key, x, context):
            return key * self.gains[1]

    plugformer.register("modifier", "gains", Gains)
    company = ("attention=kv_sharing", "architecture=decoder_only", "backend=flash")
    found = checks("modifiers.gains=true", *company)
    assert_laws_hold(found if thorough else briefly(found))


def unrecalled(self, x, context):
    return plugformer.ScoreMod(lambda score, query, key: score + key["b"], key_data={"b": x[..., :4].mT})


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"modify_scores": unrecalled}, "Per-key data comes through context.recall"),
        ({"modify_scores": lambda *_: lambda score, query, key: score}, "must return a plugformer.ScoreMod"),
        ({"modify_query": lambda *_: None}, "modify_query of modifiers.wrong gives None"),
        ({"modify_output": lambda self, out, *_: out.flatten(1, 2)}, r"gives \[1, 8, 8\], and not \[1, 4, 2, 8\]"),
        ({"modify_query": lambda self, query, *_: query, "modify_keys": print}, "Did you mean 'modify_key'"),
        ({"modify_key": lambda self, key, x, c: c.recall(x, lambda _: {"k": key})}, r"wrong recalls \['k'\].*Define"),
        ({"modify_key": lambda self, key, x, c: plugformer.CausalConv(8)(key, c)}, r"takes \[batch, 2, 8\]"),
    ],
)
def test_a_newcomers_mistakes_are_named(members, message):
    with pytest.raises(plugformer.PluginError, match=message):
        plugformer.register("modifier", "wrong", type("Wrong", (plugformer.Modifier,), members))
        small("modifiers.wrong=true").generate([[5, 6]], 3)
