"""What a layer is told, and what it can keep and pass on."""

import copy

import pytest
import torch
import torch.nn.functional as F

import plugformer
from plugformer.analysis.costs import costs
from plugformer.conformance import composition_checks
from support import assert_close, gradients_of, small, tokens
from support.kit import assert_laws_hold, quickly

pytestmark = pytest.mark.usefixtures("registry")

LOCAL = ("pattern=local", "pattern.window=4")


def feedforward(forward, **members):
    """Registers `feedforward=probe`, which is `forward(self, x, context)` and holds a copy of each of `members`."""

    class Probe(plugformer.FeedForward):
        def __init__(self, layer: int, depth: int, causal: bool, vocab_size: int):
            super().__init__()
            self.layer, self.place = layer, (layer, depth, causal, vocab_size)
            for name, member in members.items():
                setattr(self, name, copy.deepcopy(member))

        def forward(self, x, context):
            return forward(self, x, context)

    plugformer.register("feedforward", "probe", Probe)
    return "feedforward=probe"


def test_a_part_is_told_its_place_and_its_tokens():
    seen, x, source = [], tokens(2, 3), tokens(2, 5, seed=1)
    probe = feedforward(lambda self, x, context: seen.append((self.place, context.tokens)) or x)
    small(probe, "architecture=encoder_decoder", "encoder.depth=1")(x, source=source)
    assert [place for place, _ in seen] == [(0, 1, False, 50), (0, 2, True, 50), (1, 2, True, 50)]
    assert [ids.tolist() for _, ids in seen] == [source.tolist(), x.tolist(), x.tolist()]
    small(probe, "model=vit", "embedding.image_size=16")(torch.randn(1, 3, 16, 16))
    assert seen[-1][1] is None


def test_a_provided_name_is_filled_before_the_star_and_is_an_option_after_it():
    class Placed(plugformer.FeedForward):
        def __init__(self, dim, layer=None, *, depth=7):
            super().__init__()
            self.layer, self.depth = layer, depth

        def forward(self, x, context):
            return x

    plugformer.register("feedforward", "placed", Placed)
    layers = small("feedforward=placed", "layers.1.feedforward.depth=9").decoder.layers
    assert [(layer.feedforward.layer, layer.feedforward.depth) for layer in layers] == [(0, 7), (1, 9)]


def test_read_gives_the_latest_of_this_stack_and_this_pass():
    seen = []

    def forward(self, x, context):
        seen.append(context.read("layer"))
        if self.layer != 1:
            context.publish("layer", torch.tensor(self.layer))
        return x

    model = small(feedforward(forward), "architecture=encoder_decoder", "depth=4")
    for _ in range(2):
        model(tokens(1, 3), source=tokens(1, 3))
    assert seen == [None, 0, 0, 2] * 4


class Dense(plugformer.SoftmaxAttention):
    def mix_values(self, query, key, value, context):
        self.seen = context.scores(query, key), query, key
        return context.weigh(plugformer.masked_softmax(self.seen[0]), value)


def test_scores_have_the_bias_and_minus_infinity_where_hidden(device):
    plugformer.register("attention", "dense", Dense)
    model, real = small("attention=dense", "positional=alibi", *LOCAL).to(device), torch.arange(9) > 0
    found = model(tokens(1, 9).to(device), real.to(device)).logits
    assert_close(found, small("positional=alibi", *LOCAL)(tokens(1, 9), real).logits)
    scores, query, key = (tensor.cpu() for tensor in model.decoder.layers[0].attention.seen)
    distance = torch.arange(9)[:, None] - torch.arange(9)
    expected = query @ key.mT / 8**0.5 - torch.tensor([1 / 4, 1 / 16, 1 / 64, 1 / 256])[:, None, None] * distance
    visible = (distance >= 0) & (distance < 4) & real & real[:, None]
    torch.testing.assert_close(scores, expected.masked_fill(~visible, -torch.inf))


@torch.no_grad()
@pytest.mark.parametrize("static", [False, True])
def test_a_ring_gives_its_keys_oldest_first(static, device):
    plugformer.register("attention", "dense", Dense)
    model, x = small("attention=dense", "pattern=longformer", "pattern.window=4").to(device), tokens(1, 30).to(device)
    attention, cache, first = model.decoder.layers[0].attention, model.new_cache(1, 30, static=static), 0
    model(x)
    whole = attention.seen[0][0]
    for chunk in x.split([2, 1, 5, *[1] * 7, 3, 9, 1, 2], 1):
        model(chunk, cache=cache)
        for query, row in enumerate(attention.seen[0][0, 0], first):
            assert_close(row[row.isfinite()], whole[0, query][whole[0, query].isfinite()])
        first += chunk.shape[1]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (("layers.0.pattern=local",), "Give the two layers the same pattern"),
        ((*LOCAL, "layers.1.pattern.window=5"), "Give the two layers the same pattern"),
        (("layers.0.attention=lstm",), "layer 0, whose attention recalls none"),
        (("layers.0.attention=mla",), "the same key heads"),
        (("layers.0.heads=2",), "the same key heads"),
    ],
)
def test_borrowing_keys_that_would_not_be_there_is_refused(overrides, message, ideas):
    with pytest.raises(plugformer.ConfigError, match=message):
        small("attention=kv_sharing", *overrides)(tokens(1, 3))


@pytest.mark.parametrize(
    "overrides",
    [
        ("layers.1.pattern=local", "layers.1.pattern.window=3"),
        (*LOCAL, "layers.1.pattern.window=2"),
        (*LOCAL, "layers.0.attention=mha"),
    ],
)
def test_borrowing_from_a_layer_that_sees_as_much_or_more(overrides, ideas, device):
    assert_laws_hold(composition_checks("attention=kv_sharing", *overrides, device=device)[:3])


@pytest.mark.parametrize("size", [1, 2, 4])
def test_a_causal_conv_is_conv1d_on_each_documents_real_tokens(size, device):
    seen, conv = [], plugformer.CausalConv(32, size, bias=True)
    probe = feedforward(lambda self, x, context: seen.extend([x, self.conv(x, context)]) or x, conv=conv)
    model, real, documents = small(probe, "depth=1").to(device), torch.rand(3, 40) > 0.3, torch.arange(40) // 13
    model(tokens(3, 40).to(device), real, documents=documents)
    conv, (x, out) = model.decoder.layers[0].feedforward.conv, seen
    for row in range(3):
        for columns in (real[row] & (documents == document) for document in documents[real[row]].unique()):
            expected = F.conv1d(F.pad(x[row, columns].T, (size - 1, 0)), conv.weight, conv.bias, groups=32).T
            assert_close(out[row, columns], expected)


def test_a_running_sum_restarts_with_each_document_and_skips_padding(device):
    seen = []
    probe = feedforward(
        lambda self, x, context: seen.append(self.total(context.tokens[..., None], context)) or x,
        total=plugformer.RunningSum(1),
    )
    x = torch.tensor([[1, 2, 9, 3, 4, 5]], device=device)
    small(probe, "depth=1").to(device)(x, x != 9, documents=x.new_tensor([0, 0, 0, 0, 1, 1]))
    assert seen[0][x != 9].flatten().tolist() == [1, 3, 6, 4, 9]


class ConvolvedKeys(plugformer.SoftmaxAttention):
    def __init__(self, dim: int, heads: int):
        super().__init__(dim, heads)
        self.conv = plugformer.CausalConv(dim)

    def project(self, x, context):
        return super().project(self.conv(x, context), context)

    def mix_values(self, query, key, value, context):
        return context.attend(
            query, key, value, score_mod=lambda s, q, k: s + 0.3 * (k["position"] - q["position"]).abs()
        )


def test_state_in_any_module_obeys_the_laws_in_cross_attention_too(device):
    plugformer.register("attention", "convolved", ConvolvedKeys)
    probe = feedforward(
        lambda self, x, context: self.conv(x, context) + self.total(x, context).sin().to(x.dtype),
        conv=plugformer.CausalConv(32),
        total=plugformer.RunningSum(32),
    )
    overrides = ("architecture=encoder_decoder", "attention=convolved", "cross_attention=convolved", probe)
    assert_laws_hold(composition_checks(*overrides, device=device, thorough=False))


@torch.no_grad()
def test_state_is_float32_only_if_it_asks():
    class Both(torch.nn.Module, plugformer.Stateful):
        def state(self):
            return {"exact": plugformer.Float32([3]), "usual": (3,)}

    seen = []
    model = small(
        feedforward(lambda self, x, context: seen.append(context.load(self.both)) or x, both=Both())
    ).bfloat16()
    for cache in (None, model.new_cache(1, 4)):
        model(tokens(1, 2), cache=cache)
        assert {name: t.dtype for name, t in seen[-1].items()} == {"exact": torch.float32, "usual": torch.bfloat16}


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda self, x, context: self.conv(self.conv(x, context), context), "twice in one pass"),
        (lambda self, x, context: context.load(self), "must subclass plugformer.Stateful"),
        (lambda self, x, context: context.recall_from(self.layer), "not an earlier layer"),
    ],
)
def test_misuse_is_refused(forward, message):
    model = small(feedforward(forward, conv=plugformer.CausalConv(32)))
    with pytest.raises(plugformer.PluginError, match=message):
        model(tokens(1, 3), cache=model.new_cache(1, 3))


def test_streams_cannot_be_handed_to_another_block(ideas):
    with pytest.raises(plugformer.ConfigError, match="Use one block throughout"):
        small("block=hyper_connections", "layers.1.block=pre_norm")(tokens(1, 3))


def test_loops_equal_a_deeper_stack_with_repeated_weights():
    looped, deep = small("loops=3", "layers.1.attention=lstm"), small("depth=6", "layers.every2.attention=lstm")
    deep.load_state_dict(looped.state_dict(), strict=False)
    for index, layer in enumerate(deep.decoder.layers):
        layer.load_state_dict(looped.decoder.layers[index % 2].state_dict())
    ours, theirs = looped(tokens(2, 9)).logits, deep(tokens(2, 9)).logits
    assert_close(ours, theirs)
    summed = sum(gradients_of(deep(tokens(2, 9)).logits.sum(), deep.decoder.layers[i]) for i in (0, 2, 4))
    assert_close(gradients_of(ours.sum(), looped.decoder.layers[0]), summed)
    cost, deep_cost = costs(looped, 64), costs(deep, 64)
    assert (cost.flops_per_token, cost.cache_bytes) == (deep_cost.flops_per_token, deep_cost.cache_bytes)
    assert looped.new_cache(1, 64).nbytes == cost.cache_bytes
    assert cost.parameters == costs(small("layers.1.attention=lstm"), 64).parameters


@pytest.mark.parametrize(
    "overrides", [("loops=2", *LOCAL), ("model=t5", "decoder.loops=2"), ("model=t5", "encoder.loops=3")]
)
def test_loops_obey_the_laws(overrides, device, thorough):
    found = composition_checks(*overrides, device=device, thorough=False)
    if "model=t5" in overrides and not thorough:
        found = quickly([check for check in found if check.law.name != "derivatives"])
    assert_laws_hold(found)


def test_a_looped_model_is_not_exported_as_a_plain_one(tmp_path):
    with pytest.raises(plugformer.ConfigError, match="loops=2"):
        plugformer.export(small("model=llama", "loops=2"), tmp_path / "out")
