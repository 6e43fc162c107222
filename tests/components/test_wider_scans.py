"""Recurrences with a decay for each channel, several writes for each token, or a low-rank term."""

from dataclasses import replace
from itertools import product

import pytest
import torch
import torch.nn.functional as F

import plugformer
from plugformer.components.kernels import chunked_scan
from plugformer.components.scans import Chunked, Recurrent, prepared
from plugformer.conformance import checks
from plugformer.conformance.check import LawBroken
from plugformer.verify.backends import compare_scan
from support import assert_close, gradients_of, small, tokens
from support.recurrences import after_delta_step, assert_same, by_matrices, outer, wide_recurrence

KINDS = [
    {"channels": channels, "writes": writes, "low_rank": low_rank, "delta": delta}
    for channels, writes, low_rank, delta in product((False, True), (1, 3), (False, True), (False, True))
]
EVERYTHING = KINDS[-1]
each_kind = pytest.mark.parametrize("kind", KINDS, ids=lambda kind: "-".join(map(str, kind.values())))


@each_kind
def test_the_recurrence_is_the_formula(kind):
    r, n = wide_recurrence(6, **kind), kind["writes"]
    row, head = 1, 2
    transition = torch.diag_embed(r.log_decay[row, head].exp().view(6, -1).expand(6, 5))
    if r.low_rank:
        transition = transition + outer(*(tensor[row, head] for tensor in r.low_rank))
    addition = torch.zeros(6, 5, 3).double()
    for write in range(n):
        key, value = r.key[row, head // 2, write::n], r.value[row, head, write::n]
        if r.beta is None:
            addition = addition + outer(key, value)
        else:
            transition, addition = after_delta_step(transition, addition, key, value, r.beta[row, head, write::n])
    expected = by_matrices(r.query[row, head // 2], transition, addition, r.state[row, head])
    assert_close(Recurrent()(r)[0][row, head], expected, 1e-12)


@each_kind
def test_chunks_equal_the_recurrence_in_outputs_and_gradients(kind, device, monkeypatch):
    monkeypatch.setattr(chunked_scan, "CPU_SLAB", 2 * 8 * 16)  # two chunks at a time
    for length in (2, 37 if device.type == "cpu" else 70):
        r = wide_recurrence(length, **kind).map(lambda _, tensor: tensor.to(device))
        assert_same(compare_scan(Chunked(), r), 1e-10)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind["channels"] and kind["writes"] == 1], ids=str)
def test_float32_keeps_its_digits_under_strong_decay_in_some_channels(kind, device):
    r = wide_recurrence(50, **kind).map(lambda _, tensor: tensor.to(device))
    r.log_decay[..., :4] = torch.tensor([0, -20, -1000, -torch.inf])
    r.log_decay[:, :, 3:20, 4] = -300
    compared = compare_scan(Chunked(), r.map(lambda _, tensor: tensor.float()), exact=r)
    assert_same(compared, 3e-6)
    _, actual, expected = compare_scan(Chunked(), r.map(lambda _, t: t.float()), r).gradients()[3]
    assert_close(actual[..., 1], expected[..., 1], 1e-5)  # it is 1e-9 of the others


def test_chunks_have_second_derivatives_and_forward_mode():
    r = wide_recurrence(7, **EVERYTHING)

    def curvature(scan):
        def loss(log_decay):
            return scan(replace(r, log_decay=log_decay))[0].square().sum()

        at, along = r.log_decay.clone().requires_grad_(), r.low_rank[0]
        (gradient,) = torch.autograd.grad(loss(at), at, create_graph=True)
        return torch.autograd.grad(gradient, at, along)[0], torch.func.jvp(loss, (r.log_decay,), (along,))[1]

    for ours, expected in zip(curvature(Chunked()), curvature(Recurrent()), strict=True):
        assert_close(ours, expected, 1e-10)


@each_kind
def test_padding_is_skipped_and_each_document_starts_afresh(kind):
    r, columns = wide_recurrence(20, rows=1, **kind), torch.arange(20)
    real = (columns % 4 != 1) & (columns < 19)
    out, state = Chunked()(prepared(r, real[None], columns[None] == 10, "the test"))
    for own, first in ((real & (columns < 10), r.state), (real & (columns >= 10), 0 * r.state)):
        alone = r.map(lambda name, t: first if name == "state" else t[:, :, own.repeat_interleave(t.shape[2] // 20)])  # noqa: B023
        expected, last = Recurrent()(alone)
        assert_close(out[:, :, own], expected, 1e-10)
    assert_close(state, last, 1e-10)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"key": torch.ones(2, 2, 7, 5)}, "7 keys for 4 queries"),
        ({"value": torch.ones(2, 4, 4, 3)}, r"value of shape \[2, 4, 4, 3\], and not \[2, 4, 12, 3\]"),
        ({"beta": torch.ones(2, 4, 4)}, r"beta of shape \[2, 4, 4\], and not \[2, 4, 12\]"),
        ({"log_decay": torch.ones(2, 4, 4, 3)}, r"log_decay of shape .* and not \[2, 4, 4, 5\]"),
        ({"log_decay": -0.1}, "log_decay of type float"),
        ({"query": torch.ones(2, 4, 5)}, r"query of shape \[2, 4, 5\], and not \[batch"),
        ({"query": torch.ones(2, 2, 12, 5)}, "12 queries for 4 tokens"),
        ({"low_rank": torch.ones(2, 2, 4, 4, 5)}, "not a pair"),
        ({"low_rank": (torch.ones(2, 4, 4, 5), None)}, "r of type NoneType"),
        ({"low_rank": (torch.ones(2, 2, 4, 5),) * 2}, r"p of shape .* and not \[2, 4, 4, 5\]"),
    ],
)
def test_a_wrong_argument_is_named(change, message):
    with pytest.raises(plugformer.PluginError, match=message):
        prepared(replace(wide_recurrence(4, **EVERYTHING), **change), torch.ones(2, 4).bool(), None, "the test")


def test_a_scan_that_has_not_opted_in_is_never_shown_a_wider_recurrence(registry):
    class Earlier(Chunked):
        def declines(self, recurrence):
            assert not recurrence.extras

        def preference(self, recurrence):
            assert not recurrence.extras
            return 99

    plugformer.register("scan", "earlier", Earlier)
    hybrid = small("attention=gated_delta", "layers.1.attention=kimi_delta")
    assert list(hybrid(tokens(1, 5)).kernels.values()) == ["scan: earlier", "scan: chunked"]
    with pytest.raises(plugformer.BackendError, match="does not list channel_decay"):
        small("attention=gla", "attention.kernel=earlier")(tokens(1, 5))
    assert [check.law.name for check in checks("scan=earlier")] == ["recurrence"]


@pytest.mark.parametrize(
    ("feature", "fault"),
    [
        ("channel_decay", lambda r: replace(r, log_decay=r.log_decay.clamp(min=-5))),
        ("low_rank", lambda r: replace(r, low_rank=r.low_rank[::-1])),
        ("multiple_writes", lambda r: replace(r, key=r.key.flip(2))),
        ("chanel_decay", None),
    ],
)
def test_the_kit_catches_a_fault_in_what_a_scan_opts_in_to(feature, fault, registry):
    class Faulty(Chunked):
        opts_in = frozenset({feature})

        def __call__(self, recurrence):
            return super().__call__(fault(recurrence))

    plugformer.register("scan", "faulty", Faulty)
    with pytest.raises(LawBroken, match="differs" if fault else "may have only"):
        checks("scan=faulty")[1]()


def heads_of(x):
    return x.unflatten(-1, (4, -1))


def gla(own, x):
    decay = heads_of(own.decay(own.compress_decay(x)).sigmoid() ** (1 / 16))
    query, key, value = heads_of(own.query(x)) / 2, heads_of(own.key(x)), heads_of(own.value(x))
    mixed = by_matrices(query, torch.diag_embed(decay), outer(key, value))
    return own.out(own.norm(mixed).flatten(1) * F.silu(own.gate(x)))


def kimi_delta(own, x):
    query, key, value = (
        heads_of(F.silu(F.conv1d(F.pad(getattr(own, name)(x).T, (3, 0)), own.convs[name].weight, groups=32).T))
        for name in ("query", "key", "value")
    )
    query, key = (each / (each.square().sum(-1, keepdim=True) + 1e-6).sqrt() for each in (query, key))
    step = heads_of(F.softplus(own.decay.step(own.decay.compress(x)) + own.decay.step_bias))
    decay = torch.diag_embed((-own.decay.log_rate.exp()[:, None] * step).exp())
    mixed = by_matrices(query / 8**0.5, *after_delta_step(decay, 0 * decay, key, value, own.beta(x).sigmoid()))
    return own.out(own.norm(mixed).flatten(1) * own.gate(own.compress_gate(x)).sigmoid())


def delta_product(own, x):
    inputs = F.silu(F.conv1d(F.pad(own.inputs(x).T, (3, 0)), own.conv.weight, groups=160).T)
    query, key_1, key_2, value_1, value_2 = map(heads_of, inputs.split(32, 1))
    decay = (-own.log_rate.exp() * F.softplus(own.forget(x) + own.forget_bias)).exp()
    transition = decay[..., None, None] * torch.eye(8)
    step = transition, 0 * transition
    for key, value, logit in zip((key_1, key_2), (value_1, value_2), own.beta(x).split(4, 1), strict=True):
        step = after_delta_step(*step, key / key.norm(dim=-1, keepdim=True), value, 2 * logit.sigmoid())
    mixed = by_matrices(query / query.norm(dim=-1, keepdim=True) / 8**0.5, *step)
    return own.out(own.norm(mixed).flatten(1) * F.silu(own.gate(x)))


def rwkv7(own, x, first_values):
    def mapped(name):
        return own.maps[name](torch.lerp(x, F.pad(x, (0, 0, 1, -1)), own.shares[name[0]]))

    r, k, v, a = mapped("r"), mapped("k"), mapped("v"), mapped("a").sigmoid()
    v = torch.lerp(v, first_values[0], mapped("v_first").sigmoid()) if first_values else v
    first_values.append(v)
    w = torch.exp(-torch.tensor(-0.5).double().exp() * (mapped("w") + own.decay).sigmoid())
    c, k = heads_of(k * own.removal), k * torch.lerp(torch.ones_like(a), a, own.replacement)
    c = c / c.norm(dim=-1, keepdim=True)
    transition = torch.diag_embed(heads_of(w)) - outer(heads_of(a) * c, c)
    mixed = by_matrices(heads_of(r), transition, outer(heads_of(k), heads_of(v)))
    normed = F.layer_norm(mixed, [8], eps=64e-5).flatten(1) * own.norm.weight + own.norm.bias
    bonus = heads_of(r * own.bonus * k).sum(-1, keepdim=True) * heads_of(v)
    return own.out(mapped("g") * (normed + bonus.flatten(1)))


@pytest.mark.parametrize("formula", [gla, kimi_delta, delta_product, rwkv7], ids=lambda formula: formula.__name__)
def test_a_mixer_is_its_papers_formula_on_each_documents_real_tokens(formula, ideas):
    model, ids, columns = small(f"attention={formula.__name__}").double(), tokens(1, 40), torch.arange(40)
    real, documents, expected = columns % 7 != 3, columns // 25, []
    ours = model(ids, real[None], documents=documents[None]).hidden[0, real]
    for document in (0, 1):
        x, more = model.embedding.tokens(ids[0, real & (documents == document)]), [[]] if formula is rwkv7 else []
        for layer in model.decoder.layers:
            x = x + formula(layer.attention, layer.norms["attention"](x), *more)
            x = x + layer.feedforward(layer.norms["feedforward"](x), None)
        expected.append(model.decoder.final_norm(x))
    upstream = torch.randn_like(ours)
    assert_close(ours, torch.cat(expected), 1e-9)
    gradients = [
        torch.autograd.grad(out, list(model.decoder.parameters()), upstream) for out in (ours, torch.cat(expected))
    ]
    for actual, wanted in zip(*gradients, strict=True):
        assert_close(actual, wanted, 1e-8)


@pytest.mark.slow
def test_several_writes_compile_whole(ideas, device):
    torch.compiler.reset()
    model, ids = small("attention=delta_product", "depth=1", "feedforward=none").to(device), tokens(2, 37).to(device)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    outputs = [each(ids, ids > 3, documents=(ids > 47).cumsum(1)).logits for each in (compiled, model)]
    assert_close(*outputs, 1e-4)
    assert_close(*(gradients_of(logits.square().mean(), model) for logits in outputs), 1e-4)
