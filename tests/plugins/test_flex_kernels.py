"""FlexAttention's own kernels: what they compute, and that they can be built for the card. Each case compiles."""

import warnings
from dataclasses import replace

import pytest
import torch

from plugformer import PluginWarning, ScoreMod, component
from plugformer.plugins.sparse import flex_support
from plugformer.verify.backends import AttentionCall, compare_attention, random_choice
from simulated_card import counting
from support import assert_close, small, tokens
from support.attention import backend, request

pytestmark = [pytest.mark.cuda, pytest.mark.slow, pytest.mark.runs_flex_kernels]
FLEX = "sparse: FlexAttention"
TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


@pytest.fixture(autouse=True)
def nothing_tried(monkeypatch):
    monkeypatch.setattr(flex_support, "_outcomes", {})
    monkeypatch.setattr(flex_support, "_told", set())


def half():
    return torch.bfloat16 if torch.cuda.get_device_capability() >= (8, 0) else torch.float16


def t5(causal):
    bias = component("positional", "t5", heads=4, causal=causal, max_distance=64)
    torch.nn.init.normal_(bias.table.weight)
    return bias.cuda()


def call_of(dtype, length=150, queries=None, widths=(16, 16), key_heads=2, rows=2, **described):
    shapes = [(4, queries or length, widths[0]), (key_heads, length, widths[0]), (key_heads, length, widths[1])]
    inputs = [torch.randn(rows, *shape).to("cuda", dtype).requires_grad_() for shape in shapes]
    return AttentionCall(request(*inputs, **described), *inputs)


def untidy(length=150):
    columns = torch.arange(length)
    return {"mask": torch.stack([columns >= 131, columns % 7 != 3]), "documents": columns // 60}


def with_extras(call):
    """A forgetting gate under a soft cap, and the log-sum-exp."""
    gate = torch.randn(call.query.shape[:3], device="cuda", requires_grad=True)
    rule = ScoreMod(lambda s, q, k: 3 * (s / 3).tanh() + q["gate"] - k["gate"], {"gate": gate}, {"gate": gate})
    return replace(call, request=replace(call.request, score_mod=rule, return_lse=True), others={"the gate": gate})


def with_choice(call):
    return replace(call, request=replace(call.request, chosen=random_choice(call.request.sight, call.query, call.key)))


CASES = {
    "chosen keys, with all that changes scores": lambda: with_choice(
        with_extras(call_of(torch.float32, key_heads=1, positional=t5(True), **untidy()))
    ),
    "t5, documents and padding": lambda: call_of(half(), positional=t5(True), **untidy()),
    "t5 both ways, in a dilated window": lambda: call_of(
        half(), rows=1, positional=t5(False), causal=False, pattern=component("pattern", "dilated", window=9)
    ),
    "t5 at given positions, with global tokens": lambda: call_of(
        torch.float16,
        rows=1,
        key_heads=4,
        positional=t5(False),
        causal=False,
        pattern=component("pattern", "longformer", window=9),
        marks=torch.arange(150) % 41 == 7,
        positions=torch.arange(150) * 3,
    ),
    "alibi after a cache, with odd widths": lambda: call_of(
        torch.float16, 300, 130, (8, 24), 1, 1, positional=component("positional", "alibi", heads=4)
    ),
    "score_mod and return_lse": lambda: with_extras(call_of(torch.float32, rows=1, mask=untidy()["mask"][1])),
}


def assert_equals_reference(call):
    sparse = backend("sparse")
    found = compare_attention(sparse.plan(call.request), call, call.in_float32())
    assert sparse.kernel_name(call.request) == FLEX
    for pair in (*found.results, *found.gradients()):
        assert_close(pair.actual.float(), pair.expected, TOLERANCES[call.query.dtype])


@pytest.mark.parametrize("case", CASES)
def test_its_kernels_equal_reference(case):
    assert_equals_reference(CASES[case]())


def test_a_table_by_distance_follows_the_length():
    """From the second length on, the compiler makes a symbol of it."""
    torch.compiler.reset()
    bias = t5(True)
    for length in (130, 140):
        assert_equals_reference(call_of(torch.float16, length, rows=1, positional=bias))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_equals_reference(call_of(torch.float16, 150, rows=1, positional=bias))


@pytest.mark.simulated
def test_t5_on_packed_documents_takes_at_most_twice_the_launches_of_rope():
    x, launches = tokens(1, 260).cuda(), {}
    for positional, documents in (("rope", None), ("t5", (x > 60).cumsum(1))):
        model = small(f"positional={positional}", "depth=1", "heads=2").cuda().train()
        for _ in range(2):  # the first pass compiles
            with counting() as counted, torch.autocast("cuda", half()):
                out = model(x, documents=documents)
                out.logits.sum().backward()
        launches[positional] = counted.launches
    assert (set(out.kernels.values()), counted.waits) == ({FLEX}, [])
    assert launches["t5"] <= 2 * launches["rope"]


def build(call):
    """Builds and launches both passes. Returns the kernel's name, and what the user was told."""
    sparse = backend("sparse")
    with warnings.catch_warnings(record=True, action="always") as caught:
        sparse.plan(call.request)(call.query, call.key, call.value).sum().backward()
    return sparse.kernel_name(call.request), [str(each.message) for each in caught if each.category is PluginWarning]


@pytest.mark.builds_kernels
@pytest.mark.ci
def test_t5_on_packed_documents_fits_every_card():
    call = call_of(half(), 256, widths=(64, 64), positional=t5(True), documents=torch.arange(256) // 60)
    assert build(call) == (FLEX, [])


@pytest.mark.builds_kernels
def test_chosen_keys_fit_every_card():
    assert build(with_choice(call_of(half(), 256, widths=(64, 64), **untidy(256)))) == (FLEX, [])


@pytest.mark.builds_kernels
def test_a_wide_kernel_fits_where_that_is_taken_on_trust_and_elsewhere_may_give_way_to_tiles(monkeypatch):
    alibi = component("positional", "alibi", heads=4)
    call = call_of(half(), 256, widths=(128, 128), positional=alibi, **untidy(256))
    with monkeypatch.context() as patch:
        patch.setattr(torch.compiler, "is_compiling", lambda: True)
        trusted = flex_support.ruled_out(call.request) is None
    name, told = build(call)
    if trusted or name == FLEX:
        assert (name, told) == (FLEX, [])
    else:
        assert name.startswith("sparse: blocks, since FlexAttention could not be compiled here")
        assert len(told) == 1
        assert "out of resource" in told[0]


@pytest.mark.builds_kernels
def test_a_compiled_model_builds_with_a_dilated_window_and_t5():
    """On a card that is not taken on trust, the uncompiled pass lets FlexAttention join the graph."""
    torch.compiler.reset()
    model = small("pattern=dilated", "pattern.window=4", "positional=t5", "depth=1", "backend=sparse").cuda().train()
    for forward in (model, torch.compile(model, fullgraph=True)):
        with torch.autocast("cuda", half()):
            out = forward(tokens(1, 128).cuda())
        out.logits.sum().backward()
        assert set(out.kernels.values()) == {FLEX}
