"""Bidirectional runs in a causal stack."""

import copy
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import plugformer
from plugformer.components.inputs import Inputs, locate
from plugformer.components.kernels.tiling import bounds_from_shape
from plugformer.components.patterns import Local
from plugformer.plugins.sparse.block_layout import occupied_strips
from plugformer.training.devices.activation_checkpointing import recompute_layers
from support import assert_close, gradients_of, small, tokens
from support.attention import attend, request

pytestmark = pytest.mark.usefixtures("registry")

LOCAL = ("pattern=local", "pattern.window=4")
IDS = torch.tensor([[1, 1, 1, 1, 1, 1, 0, 0, 1, 1, 2, 2], [0, 3, 3, 0, 3, 3, 4, 4, 4, 4, 4, 0]])
"""No run crosses column 6."""


def visible(ids, mask=None, documents=None):
    """[rows, queries, keys], token by token."""
    rows, length = ids.shape
    seen = torch.zeros(rows, length, length, dtype=torch.bool)
    for row in range(rows):
        real = [column for column in range(length) if mask is None or mask[row, column]]
        labels = [(0 if documents is None else int(documents[row, c]), int(ids[row, c])) for c in real]
        for index, query in enumerate(real):
            first = last = index
            while first and labels[first - 1][0] == labels[index][0]:
                first -= 1
            while labels[index][1] and last + 1 < len(real) and labels[last + 1] == labels[index]:
                last += 1
            seen[row, query, real[first : last + 1]] = True
    return seen


def untidy(rows, length, longest):
    """Random runs, with padding and documents that cut across them."""
    generator = torch.Generator().manual_seed(length)
    chance = torch.rand(3, rows, length, generator=generator)
    ids = (chance[0] < 3 / longest).cumsum(1) * 2 // 3 % 3
    return {"runs": ids, "mask": chance[1] > 0.2, "documents": (chance[2] < 1 / longest).cumsum(1)}


def test_a_run_is_contiguous_among_real_tokens_and_ends_with_its_document():
    given = untidy(40, 14, longest=8)
    given["mask"][0] = False
    for names in (["runs"], ["runs", "mask"], ["runs", "documents"], list(given)):
        inputs, x = {name: given[name] for name in names}, torch.empty(40, 14)
        span = locate(Inputs(**inputs).checked(x), x, None)[0]
        expected = visible(inputs["runs"], inputs.get("mask"), inputs.get("documents"))
        assert torch.equal(plugformer.Sight(span, span, causal=True).mask()[:, 0], expected)
        assert not (expected & (torch.arange(14) >= torch.tensor(span.run_stops)[:, None])).any()


def test_one_run_over_the_row_is_an_encoder_and_zeros_are_causal():
    decoder, encoder, x = (
        small("positional=alibi"),
        small("positional=alibi", "architecture=encoder_only"),
        tokens(2, 9),
    )
    encoder.load_state_dict({name.replace("decoder", "encoder"): t for name, t in decoder.state_dict().items()})
    assert_close(decoder(x, bidirectional=torch.ones_like(x)).logits, encoder(x).logits)
    assert torch.equal(decoder(x, bidirectional=torch.zeros_like(x)).logits, decoder(x).logits)


@pytest.mark.parametrize("name", ["flash", "sparse"])
@pytest.mark.parametrize(
    ("length", "pattern", "bias", "tidy"),
    [
        (130, None, None, True),
        (300, None, None, False),
        (300, "local", "t5", True),
        (300, "dilated", "alibi", True),
        (300, "longformer", None, False),
    ],
)
def test_a_backend_equals_the_formula(name, length, pattern, bias, tidy, device):
    given = untidy(2, length, longest=200)
    given = {"runs": given["runs"]} if tidy else given
    seen = visible(given["runs"], given.get("mask"), given.get("documents"))[:, None].to(device)
    order = locate(Inputs(**given).checked(x := torch.empty(2, length)), x, None)[0].order.to(device)
    pairs = order[:, None, :, None], order[:, None, None]
    pattern = pattern and plugformer.component("pattern", pattern, window=20)
    bias = bias and plugformer.component("positional", bias, heads=2, **({"causal": True} if bias == "t5" else {}))
    leaves = [torch.randn(2, 2, length, 32, device=device, requires_grad=True) for _ in range(3)]
    query, key, value = leaves
    scores = query @ key.mT / 32**0.5
    if bias is not None:
        leaves += [torch.nn.init.normal_(table) for table in bias.to(device).parameters()]
        scores = scores + bias.bias(torch.arange(2, device=device)[:, None, None], *pairs)
    seen = seen if pattern is None else seen & pattern.allows(*pairs)
    expected = plugformer.masked_softmax(scores.masked_fill(~seen, -torch.inf)) @ value
    actual = attend(name, query, key, value, pattern=pattern, positional=bias, **given)
    assert_close(actual, expected)
    upstream = torch.randn_like(expected)
    for pair in zip(*(torch.autograd.grad(out, leaves, upstream) for out in (actual, expected)), strict=True):
        assert_close(*pair)


@pytest.mark.parametrize(("pattern", "share"), [(None, 0.6), (Local(window=32), 0.1)])
def test_tiles_beyond_a_run_or_a_window_are_skipped(pattern, share):
    x = torch.empty(1, 1, 2048, 8)
    asked = request(x, x, x, pattern=pattern, runs=(torch.arange(2048) < 600).long())
    asked = replace(asked, sight=replace(asked.sight, queries=asked.sight.keys))  # the whole span, and not a part
    for bounds in (bounds_from_shape(asked), [strip.bounds for strip in occupied_strips(asked)]):
        assert sum((last - first) * (stop - start) for first, last, start, stop in bounds) < share * 2048**2


@torch.no_grad()
@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("overrides", [("positional=t5",), (*LOCAL, "attention=mla"), ("model=t5", *LOCAL)])
def test_cached_chunks_equal_the_full_pass(overrides, static):
    model, x = small(*overrides), tokens(2, 12)
    given = {"inputs": x, "mask": x > 6, "bidirectional": IDS}
    source = {"source": tokens(2, 5)} if model.reads_source else {}
    expected, cache = model(**given, **source).logits, model.new_cache(2, 12, static=static)
    assert not torch.allclose(expected, model(x, x > 6, **source).logits)
    for columns in (slice(0, 6), slice(6, 11)):
        given["bidirectional"] = IDS * (torch.arange(12) < 11)
        expected = model(**given, **source).logits
        chunk = {name: value[:, columns] for name, value in given.items()}
        assert_close(model(**chunk, **source, cache=cache).logits[chunk["mask"]], expected[:, columns][chunk["mask"]])
    assert_close(model(x[:, 11:], cache=cache).logits[x[:, 11:] > 6], expected[:, 11:][x[:, 11:] > 6])


@torch.no_grad()
def test_a_run_that_continues_from_the_last_chunk_is_refused_and_the_cache_is_kept():
    model, x = small(), tokens(2, 4)
    ones, padded = torch.ones_like(x), torch.tensor([[False, True, True, False]] * 2)
    cache = model.new_cache(2, 32)
    model(x, padded, bidirectional=torch.tensor([[0, 1, 1, 0], [0, 2, 2, 0]]), documents=ones, cache=cache)
    model(x, torch.zeros_like(padded), bidirectional=ones, cache=cache)
    cache.reorder([1, 0])
    for first in (ones * torch.tensor([[2], [0]]), ones):
        with pytest.raises(plugformer.InputError, match="continues from the last chunk"):
            model(x, padded, bidirectional=first, cache=cache)
    assert cache.length == 8
    model(x, bidirectional=ones * torch.tensor([[1], [2]]), cache=copy.deepcopy(cache))
    model(x, bidirectional=ones, documents=2 * ones, cache=copy.deepcopy(cache))
    model(x[:, :1], cache=cache)
    model(x, bidirectional=ones, cache=cache)


@torch.no_grad()
@pytest.mark.parametrize("overrides", [(), LOCAL])
def test_a_block_is_read_again_from_a_save_point_and_is_never_cut_short(overrides):
    model, x = small(*overrides), tokens(1, 12)
    ids, cache = torch.arange(12) // 6 + 1, model.new_cache(1, 12)
    model(x[:, :6], bidirectional=ids[:6], cache=cache)
    assert not cache.rewind(3)
    cache.save_point()
    model(x[:, :6], bidirectional=ids[6:], cache=cache)
    assert cache.rewind(9)
    assert cache.length == 6
    assert_close(model(x[:, 6:], bidirectional=ids[6:], cache=cache).logits, model(x, bidirectional=ids).logits[:, 6:])


def test_generation_reads_each_prompt_as_one_run():
    model, prompts = small(*LOCAL), [[5, 6, 7, 8, 9, 3], [4, 2]]
    for prompt, result in zip(prompts, model.generate(prompts, 17, eos=None, bidirectional=True), strict=True):
        row = torch.tensor([prompt + result.tokens])
        logits = model(row, bidirectional=torch.arange(row.shape[1]) < len(prompt)).logits
        assert logits[0, len(prompt) - 1 : -1].argmax(-1).tolist() == result.tokens


def test_inner_layers_see_the_chosen_tokens_of_a_run_and_no_further(ideas):
    """The hourglass takes every second token. The two runs with id 1 are neighbours among those."""
    model, x = small("depth=1", "block=hourglass", "block.every=2"), tokens(1, 12)
    out = model(x, bidirectional=torch.tensor([1, 1, 1, 1, 1, 0, 1, 1, 1, 0, 0, 0]), attention_weights=True)
    weights = out.attention_weights["decoder.layers.0.inner.layers.0.attention"][0, 0, ::2, ::2]
    assert torch.equal(weights > 0, visible(torch.tensor([[1, 1, 1, 2, 2, 0]]))[0])


def test_checkpointing_keeps_the_runs():
    model, x = small("modifiers.sinks=true").train(), tokens(2, 12)
    expected = gradients_of(model(x, bidirectional=IDS).logits.square().sum(), model)
    recompute_layers(model)
    assert_close(gradients_of(model(x, bidirectional=IDS).logits.square().sum(), model), expected)


def test_a_heads_own_layers_do_not_see_their_targets(ideas):
    """The last token of the prefix is given the first of the answer, which the one before it must predict."""
    model, x = small("head=multi_token"), tokens(1, 8)
    found = []
    for first_answer in (1, 2):
        x[0, 5] = first_answer
        out = model(x, bidirectional=torch.arange(8) < 5, targets=x.roll(-1), capture="head.block")
        found.append(out.captured["head.block"])
    assert torch.equal(found[0][:, :4], found[1][:, :4])
    assert not torch.allclose(found[0][:, 4], found[1][:, 4])


class OwnTriangle(plugformer.SoftmaxAttention):
    plain_attend = True

    def mix_values(self, query, key, value, context):
        return F.scaled_dot_product_attention(query, key, value, is_causal=True)


class RunningMean(plugformer.Attention):
    def forward(self, x, context):
        return x.cumsum(1) / (context.order[..., None] + 1)


class Earlier(plugformer.Pattern):
    def allows(self, query, key):
        return (query - key < 4) & (key <= query)


class Boundless(plugformer.Pattern):
    def allows(self, query, key):
        return query - key < 4

    def reach(self):
        return plugformer.Reach(3)


class Triangular(plugformer.Backend):
    opts_in = frozenset({"score_mod", "return_lse"})

    def preference(self, request):
        return 100

    def plan(self, request):
        return lambda *tensors: F.scaled_dot_product_attention(*tensors, is_causal=request.sight.causal)


@pytest.mark.parametrize(
    ("override", "name"),
    [
        ("layers.1.attention=lstm", "LSTM in decoder.layers.1"),
        ("attention=gated_delta", "GatedDelta"),
        ("attention=short_conv", "ShortConv"),
        ("attention=cope", "ContextualPositions"),
        ("modifiers.forgetting=true", "ForgetGate"),
        ("attention=own", "OwnTriangle"),
        ("attention=mean", "RunningMean"),
        ("pattern=earlier", "Earlier"),
        ("pattern=boundless", "Boundless"),
    ],
)
def test_a_part_that_reads_one_way_is_refused_by_name(override, name, request):
    parts = [("attention", "own", OwnTriangle), ("attention", "mean", RunningMean)]
    for part in [*parts, ("pattern", "earlier", Earlier), ("pattern", "boundless", Boundless)]:
        plugformer.register(*part)
    if override in ("attention=cope", "modifiers.forgetting=true"):
        request.getfixturevalue("ideas")
    model = small(override)
    with pytest.raises(plugformer.ConfigError, match=f"{name}.* cannot honour `bidirectional`"):
        model(tokens(2, 12), bidirectional=IDS)


def test_a_backend_that_has_not_opted_in_is_sent_no_runs():
    plugformer.register("backend", "triangular", Triangular)
    x, model = tokens(2, 12), small("backend=triangular")
    cache = model.new_cache(2, 12)
    with pytest.raises(plugformer.BackendError, match="does not list bidirectional"):
        model(x, bidirectional=IDS, cache=cache)
    assert cache.length == 0
    assert_close(small()(x, bidirectional=IDS).logits, small("backend=reference")(x, bidirectional=IDS).logits)


@pytest.mark.parametrize(
    ("overrides", "ids", "message"),
    [
        ((), IDS[:, :5], "bidirectional has shape"),
        ((), IDS.float(), "must hold integers"),
        ((), "prefix", "must be a .batch, length. tensor"),
        ((), -IDS, "negative id"),
        (("architecture=encoder_only",), IDS, "would do nothing"),
    ],
)
def test_bad_ids_are_refused(overrides, ids, message):
    with pytest.raises(plugformer.InputError, match=message):
        small(*overrides)(tokens(2, 12), bidirectional=ids)
