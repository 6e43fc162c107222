"""Connections, alone and together, against their formulas written out on the model's own sublayers."""

import copy

import pytest
import torch
import torch.nn.functional as F

import plugformer
from plugformer.conformance import composition_checks
from plugformer.training.devices.activation_checkpointing import recompute_layers
from support import assert_close, small, tokens
from support.kit import assert_laws_hold

pytestmark = pytest.mark.usefixtures("ideas")

STREAMS = 3
ON = {
    "mhc": f"connections.mhc.streams={STREAMS}",
    "attention_residuals": "connections.attention_residuals=true",
    "ngram_embedding": "connections.ngram_embedding.rows=97",
    "per_layer_embedding": "connections.per_layer_embedding.width=6",
    "canon": "connections.canon.size=3",
    "branch_scale": "connections.branch_scale.factor=0.3",
    "stream_scale": "connections.stream_scale.factor=0.8",
}
TOGETHER = ("mhc", "per_layer_embedding", "canon")


def rms(x):
    return x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt()


def noisy(*overrides):
    model = small(*overrides).double()
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.2 * torch.randn(weight.shape, generator=generator)
    return model


def plain_attention(own, x):
    q, k, v = (
        layer(x).unflatten(-1, (own.heads.query, -1)).transpose(1, 2) for layer in (own.query, own.key, own.value)
    )
    return own.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


def ngrams(own, ids):
    found = []
    for back, table in enumerate(own.tables, 1):
        rows = []
        for row in ids.tolist():
            grams = [[row[t], *(row[t - k] + 1 if t >= k else 0 for k in range(1, back + 1))] for t in range(len(row))]
            rows.append([sum(n * 1_000_003**k for k, n in enumerate(gram[::-1])) % (2**31 - 1) % 97 for gram in grams])
        found.append(table.weight[torch.tensor(rows)])
    return own.out(torch.cat(found, -1))


def mhc_weights(own, name, x):
    gains = own.gains[name].repeat_interleave(torch.tensor([STREAMS, STREAMS, STREAMS**2]))
    logits = gains * (rms(x.flatten(2)) @ own.maps[name].weight.T) + own.biases[name]
    mix = logits[..., 2 * STREAMS :].unflatten(-1, (STREAMS, STREAMS)).exp()
    for _ in range(20):
        mix = mix / mix.sum(-2, keepdim=True)
        mix = mix / mix.sum(-1, keepdim=True)
    return logits[..., :STREAMS].sigmoid(), 2 * logits[..., STREAMS : 2 * STREAMS].sigmoid(), mix


def weighted(query, values):
    weights = torch.stack([rms(value) @ query for value in values], -1).softmax(-1)
    return sum(weights[..., index, None] * value for index, value in enumerate(values))


def by_formula(model, ids, on):
    """A decoder of sandwich blocks. Attention residuals come only with ideas that stay within a branch."""
    x0 = model.embedding(ids)
    x, outputs, layers = x0[:, :, None].repeat(1, 1, STREAMS if "mhc" in on else 1, 1), [x0], model.decoder.layers
    for layer in layers:
        own = layer.connections
        if "ngram_embedding" in on:
            x = x + ngrams(own["ngram_embedding"], ids)[:, :, None]
        for name in ("attention", "feedforward"):
            read, write, mix = mhc_weights(own["mhc"], name, x) if "mhc" in on else [torch.ones(1).double()] * 3
            h = (read[..., None] * x).sum(2)
            if "attention_residuals" in on and len(outputs) > 1:
                h = weighted(own["attention_residuals"].queries[name], outputs)
            h = layer.norms[name](h)
            if "canon" in on:
                h = h + F.conv1d(F.pad(h.mT, (2, 0)), own["canon"].convs[name].weight, groups=h.shape[2]).mT
            out = plain_attention(layer.attention, h) if name == "attention" else layer.feedforward(h, None)
            outputs.append(layer.output_norms[name](out) * (0.3 if "branch_scale" in on else 1))
            x = (mix @ x if "mhc" in on else x) + write[..., None] * outputs[-1][:, :, None]
        if "per_layer_embedding" in on:
            part, weight = own["per_layer_embedding"], layers[0].connections["per_layer_embedding"].projection_norm
            e = (6**0.5 * part.table.weight[ids] + weight * rms(part.projection(x0) / x0.shape[2] ** 0.5)) / 2**0.5
            x = x + part.output_norm(part.out(F.silu(part.gate(x.mean(2))) * e))[:, :, None]
        if "stream_scale" in on:
            x = x * torch.tensor(0.8).double()
    last = weighted(own["attention_residuals"].final_query, outputs) if "attention_residuals" in on else x.mean(2)
    return model.head(model.decoder.final_norm(last), None)


@pytest.mark.parametrize(
    "on",
    [
        *((name,) for name in ON),
        TOGETHER,
        ("mhc", "ngram_embedding", "branch_scale"),
        ("attention_residuals", "canon", "branch_scale"),
    ],
    ids=" ".join,
)
def test_outputs_and_gradients_are_the_formulas(on):
    model, ids = noisy("block=sandwich", "positional=none", *map(ON.get, on)), tokens(2, 9)
    actual, expected = model(ids).logits, by_formula(model, ids, on)
    assert_close(actual, expected, 1e-9)
    direction = torch.randn_like(actual)
    found, wanted = (torch.autograd.grad(out, list(model.parameters()), direction) for out in (actual, expected))
    torch.testing.assert_close(found, wanted, rtol=1e-7, atol=1e-8)


def test_mhc_per_layer_embeddings_canon_and_sandwich_obey_the_laws_together(device):
    overrides = ("block=sandwich", *map(ON.get, TOGETHER), "connections.mhc.iterations=2")
    assert_laws_hold(composition_checks(*overrides, device=device, thorough=False))


@pytest.mark.parametrize("block", [*plugformer.names("block"), "canon", "deepnorm", "hourglass"])
def test_all_go_together_in_every_block(block):
    model, ids = noisy(f"block={block}", *ON.values(), "connections.mhc.iterations=2"), tokens(2, 9)
    whole, cache = model(ids).logits, model.new_cache(2, 9)
    with torch.no_grad():
        assert_close(torch.cat([model(chunk, cache=cache).logits for chunk in ids.split([1, 5, 3], 1)], 1), whole, 1e-9)
    assert all(gradient.any() for gradient in torch.autograd.grad(whole.square().sum(), list(model.parameters())))


def test_activation_checkpointing_changes_no_gradient():
    model, ids = noisy("architecture=encoder_decoder", *ON.values(), "connections.mhc.iterations=2"), tokens(2, 9)
    recompute_layers(twin := copy.deepcopy(model))
    for each in (model, twin):
        each(ids, source=ids[:, :5]).logits.square().sum().backward()
    torch.testing.assert_close([p.grad for p in twin.parameters()], [p.grad for p in model.parameters()])


def test_streams_are_averaged_for_a_layer_that_has_none():
    model, seen = noisy("depth=3", ON["mhc"], "layers.1.connections.mhc=false"), []
    for layer in model.decoder.layers:
        layer.register_forward_hook(lambda module, given, out: seen.append((given[0], out)))
    model(tokens(2, 5))
    assert_close(seen[1][0], seen[0][1].mean(2))
    assert_close(seen[2][0], torch.stack([seen[1][1]] * STREAMS, 2))


def test_a_sublayer_replaced_by_hand_still_has_its_input_changed():
    model, donor, ids = noisy(ON["canon"]), noisy(), tokens(2, 9)
    expected = model(ids).logits
    for name in ("attention", "feedforward"):
        (new := getattr(donor.decoder.layers[0], name)).load_state_dict(
            getattr(model.decoder.layers[0], name).state_dict()
        )
        setattr(model.decoder.layers[0], name, new)
    for _ in range(2):
        assert_close(model(ids).logits, expected, 1e-9)


@torch.no_grad()
def test_a_connection_replaced_by_hand_keeps_its_state_in_the_cache():
    model, ids = noisy(ON["canon"]), tokens(2, 9)
    expected, connections = model(ids).logits, model.decoder.layers[0].connections
    connections["canon"] = copy.deepcopy(connections["canon"])
    cache = model.new_cache(2, 9)
    assert_close(torch.cat([model(chunk, cache=cache).logits for chunk in ids.split(4, 1)], 1), expected, 1e-9)


def test_streams_follow_a_layer_or_a_connection_that_is_changed_by_hand():
    wanted, ids = noisy(ON["mhc"], "layers.0.connections.mhc=false"), tokens(2, 9)
    deleted, swapped, widened = noisy(ON["mhc"]), noisy(ON["mhc"]), noisy()
    del deleted.decoder.layers[0].connections["mhc"]
    swapped.decoder.layers[0] = copy.deepcopy(wanted.decoder.layers[0])
    widened.decoder.layers[1] = copy.deepcopy(wanted.decoder.layers[1])
    for model in (deleted, swapped, widened):
        model.load_state_dict(wanted.state_dict())
        assert_close(model(ids).logits, wanted(ids).logits, 1e-9)


class OwnSums(plugformer.Block):
    def __init__(self, dim, attention, feedforward, norm):
        super().__init__()
        self.attention, self.feedforward = attention, feedforward
        self.norms = torch.nn.ModuleDict({"attention": norm(dim), "feedforward": norm(dim)})

    def forward(self, x, context):
        x = x + self.attention(self.norms["attention"](x), context)
        return x + self.feedforward(self.norms["feedforward"](x), context=context)


def test_a_block_that_does_its_own_adding_takes_every_connection_but_a_join():
    plugformer.register("block", "own_sums", OwnSums)
    on, ids = [ON[name] for name in ("ngram_embedding", "canon", "per_layer_embedding")], tokens(2, 9)
    assert_close(small("block=own_sums", *on)(ids).logits, small(*on)(ids).logits)
    for name in ("mhc", "branch_scale"):
        with pytest.raises(plugformer.ConfigError, match=r'context.residual\("attention", x, f\)'):
            small("block=own_sums", ON[name])(ids)


class OnlyInner(plugformer.Block):
    def __init__(self, blocks):
        super().__init__()
        self.inner = blocks(1)

    def forward(self, x, context):
        return context.run(self.inner, x)


def test_a_block_with_no_branch_of_its_own_has_its_inner_layers_joined():
    plugformer.register("block", "only_inner", OnlyInner)
    on, ids = ("depth=1", ON["mhc"], ON["canon"], ON["branch_scale"]), tokens(2, 9)
    plain, nested = noisy(*on), noisy("block=only_inner", *on)
    weights = plain.state_dict()
    nested.load_state_dict({name.replace("layers.0.", "layers.0.inner.layers.0."): weights[name] for name in weights})
    assert_close(nested(ids).logits, plain(ids).logits, 1e-9)


@pytest.mark.parametrize(
    ("join", "message"),
    [
        (lambda x, branch: x, "0 times"),
        (lambda x, branch: branch(x) + branch(x), "2 times"),
        (lambda x, branch: branch(x)[:, :1], r"gives \[2, 1, 32\]"),
        (lambda x, branch: branch(x[0]), r"calls its branch on \[9, 32\]"),
    ],
)
def test_a_wrong_join_is_refused(join, message):
    wrong = type("Wrong", (plugformer.Connection,), {"join": lambda self, name, x, branch, context: join(x, branch)})
    plugformer.register("connection", "wrong", wrong)
    with pytest.raises(plugformer.PluginError, match=message):
        small("connections.wrong=true")(tokens(2, 9))


def test_two_ways_to_widen_the_stream_are_refused():
    plugformer.register("connection", "twin", type(small(ON["mhc"]).decoder.layers[0].connections["mhc"]))
    with pytest.raises(plugformer.ConfigError, match="both widen"):
        small(ON["mhc"], "connections.twin=true")
    with pytest.raises(plugformer.ConfigError, match="has connections of its own"):
        small("block=hyper_connections", ON["per_layer_embedding"])(tokens(2, 9))


@torch.no_grad()
@pytest.mark.parametrize("seed", range(5))
def test_previous_tokens_skip_padding_and_stop_at_a_documents_start(seed):
    generator, found = torch.Generator().manual_seed(seed), []
    model = small("depth=1", "vocab_size=3000", "connections.ngram_embedding.longest=4").bfloat16()
    model.decoder.layers[0].connections["ngram_embedding"].previous.register_forward_hook(lambda *a: found.append(a[2]))
    ids, mask = torch.randint(3000, (3, 16), generator=generator), torch.rand(3, 16, generator=generator) < 0.7
    documents, cache = (torch.rand(3, 16, generator=generator) < 0.15).cumsum(1), model.new_cache(3, 16)
    for chunk, real, its_documents in zip(*(t.split([1, 6, 1, 2, 6], 1) for t in (ids, mask, documents)), strict=True):
        model(chunk, real, documents=its_documents, cache=cache)
    for row, previous in enumerate(torch.cat(found, 1).tolist()):
        for t in range(16):
            earlier = ids[row, :t][mask[row, :t] & (documents[row, :t] == documents[row, t])].tolist()[::-1]
            assert previous[t] == ([*earlier, -1, -1, -1][:3] if mask[row, t] else [-1] * 3)
