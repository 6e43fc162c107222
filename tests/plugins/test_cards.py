"""Which kernel each card gets, judged on a CPU by PyTorch's own rules, as support/cards.py has them."""

import threading
from dataclasses import replace
from itertools import product

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from plugformer import component
from plugformer.components.kernels.tiling import bounds_from_shape
from support import assert_close, small
from support.attention import attend, backend, request
from support.cards import CARDS, on_card
from support.on_cuda import model_on

DTYPES = {torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
WIDTHS = (12, 64, 128, 200, 256, 320)
MASKS = {
    "none": lambda n: {"causal": False},
    "causal": lambda n: {},
    "padded keys": lambda n: {"causal": False, "mask": torch.arange(n) < torch.tensor([[n], [3]])},
    "padded": lambda n: {"mask": torch.arange(n) >= torch.tensor([[0], [n - 3]])},
    "window": lambda n: {"pattern": component("pattern", "local", window=3)},
    "documents": lambda n: {"documents": torch.arange(n) // 7},
    "alibi": lambda n: {"positional": component("positional", "alibi", heads=4)},
    "t5": lambda n: {"positional": t5(), "mask": torch.arange(n) < torch.tensor([[n], [n - 4]])},
}


def t5():
    bias = component("positional", "t5", heads=4, causal=True)
    torch.nn.init.normal_(bias.table.weight)
    return bias


def inputs_of(length=9, width=64, dtype=torch.bfloat16, queries=None):
    shapes = [(2, 4, queries or length, width), (2, 2, length, width), (2, 2, length, width)]
    return [torch.randn(shape).to(dtype).requires_grad_(torch.is_grad_enabled()) for shape in shapes]


def as_if_on_cuda(*inputs, **described):
    return replace(request(*inputs, **described), device=torch.device("cuda"))


def served(card, inputs, **described):
    """The kernels that `auto` called, whose results and gradients have been held to `reference`."""
    asked = as_if_on_cuda(*inputs, **described)
    leaves = [*(x for x in inputs if x.requires_grad), *asked.bias_parameters]

    def results(out):
        return [out, *(torch.autograd.grad(out.float().sin().sum(), leaves) if leaves else ())]

    with on_card(card) as calls:
        actual = results(backend("auto").plan(asked)(*inputs))
    for found, wanted in zip(actual, results(attend("reference", *inputs, **described)), strict=True):
        assert_close(found, wanted, DTYPES[inputs[0].dtype])
    return calls


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("card", CARDS)
def test_every_request_has_a_fused_kernel_that_pytorch_allows(card, dtype):
    for mask, width, gradients in product(MASKS.values(), WIDTHS, (False, True)):
        with torch.set_grad_enabled(gradients):
            (call,) = served(card, inputs_of(9, width, dtype), **mask(9))
        assert call.kernel != "math"


@pytest.mark.parametrize("card", CARDS)
def test_so_does_one_with_dropout(card):
    for mask, width in product(("causal", "t5"), WIDTHS):
        inputs = inputs_of(width=width)
        with on_card(card) as calls:
            backend("auto").plan(as_if_on_cuda(*inputs, dropout=0.1, **MASKS[mask](9)))(*inputs).sum().backward()
        assert [(call.dropout, call.kernel == "math") for call in calls] == [(0.1, False)]


@torch.no_grad()
@pytest.mark.parametrize("mask", ["padded", "window", "alibi"])
@pytest.mark.parametrize("length", [33, 65, 129, 193])
def test_grouped_heads_get_the_last_query_right_when_a_block_holds_it_alone(length, mask):
    query, key, value = inputs_of(length, 8, torch.float32)
    served("A100", [query, key, value], **MASKS[mask](length))
    served("A100", [query, *(x[:, :1].expand(-1, 4, -1, -1) for x in (key, value))], **MASKS[mask](length))
    served("A100", [query[:, :, -1:], key, value], **MASKS[mask](length))


def test_and_so_the_first_token_after_such_a_prompt(monkeypatch):
    model, prompts = small("attention=gqa", "max_length=128"), [list(range(1, 50)) + [1] * 16, [2] * 9]
    expected = model.generate(prompts, 1)
    with model_on("A100", monkeypatch) as calls:
        actual = model.generate(prompts, 1)
    assert {call.kernel for call in calls} == {"efficient"}
    assert [result.tokens for result in actual] == [result.tokens for result in expected]
    assert_close(torch.tensor([result.score for result in actual]), [result.score for result in expected])


@pytest.mark.parametrize(
    ("card", "length", "gradients", "kernel"),
    [
        ("H100", 128, True, "cudnn"),
        ("H100", 128, False, "flash"),
        ("H100", 100, True, "flash"),
        (replace(CARDS["H100"], cudnn=91002), 128, True, "flash"),
        ("RTX 5090", 128, True, "flash"),
        ("A100", 128, True, "flash"),
        ("RTX 4090 on Windows", 128, True, "efficient"),
        ("T4", 128, False, "efficient"),
    ],
)
def test_cudnn_runs_only_where_pytorch_prefers_it_and_shapes_recur(card, length, gradients, kernel):
    with torch.set_grad_enabled(gradients):
        assert [call.kernel for call in served(card, inputs_of(length))] == [kernel]


def test_the_record_says_when_a_card_works_in_float32():
    with on_card("T4"):
        assert backend("auto").kernel_name(as_if_on_cuda(*inputs_of())) == "flash: fused efficient kernel in float32"


@pytest.mark.parametrize(("left", "kernels"), [(SDPBackend.EFFICIENT_ATTENTION, ["efficient"]), (SDPBackend.MATH, [])])
def test_a_kernel_that_the_user_turned_off_stays_off_and_tiles_are_the_last_resort(left, kernels):
    with sdpa_kernel(left):
        assert [call.kernel for call in served("A100", inputs_of())] == kernels


@pytest.mark.parametrize("card", ["T4", "A100"])
def test_slices_of_a_wider_projection_are_aligned_first(card):
    served(card, [x[..., 3:11] for x in inputs_of(width=13, dtype=torch.float16)])


def test_threads_leave_pytorchs_switches_as_they_were(monkeypatch):
    """The second thread would enter while the first is inside, and leave after it."""
    inputs, entered, left = inputs_of(), threading.Event(), threading.Event()
    with on_card("A100"):
        kernel = backend("flash").plan(as_if_on_cuda(*inputs))
    second = threading.Thread(target=kernel, args=inputs)

    def overlapping(query, *rest, **options):
        if threading.current_thread() is second:
            entered.set()
            left.wait()
        else:
            second.start()
            entered.wait(0.2)
        return query

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", overlapping)
    kernel(*inputs)
    left.set()
    second.join()
    assert torch.backends.cuda.math_sdp_enabled()


@pytest.mark.parametrize(
    ("card", "rows", "mask", "kernel"),
    [
        ("T4", 31, "causal", "fused efficient"),
        ("T4", 32, "causal", "tiles, for dropout on 2^31"),
        ("A100", 32, "causal", "fused FlashAttention"),
        ("A100", 32, "alibi", "fused efficient"),
        ("A100", 512, "alibi", "tiles, for dropout on 2^31"),
        ("A100", 65_536, "causal", "tiles, for more than 65,535 rows"),
    ],
)
def test_calls_that_would_overflow_a_kernels_counters_go_to_tiles(card, rows, mask, kernel):
    """4 heads of 4,096 x 4,096 scores are 2^26, and a strip of them is 2^22."""
    asked = as_if_on_cuda(*inputs_of(4096, 8, torch.float16), dropout=0.1, **MASKS[mask](4096))
    with on_card(card):
        assert backend("flash").kernel_name(replace(asked, batch=rows)).startswith(f"flash: {kernel}")


@pytest.mark.parametrize("mask", ["causal", "alibi", "t5"])
def test_one_token_has_a_kernel(mask):
    described = {"positional": t5()} if mask == "t5" else MASKS[mask](1)
    inputs = inputs_of(1, 8, torch.float32)
    with on_card("A100"):
        out = backend("auto").plan(as_if_on_cuda(*inputs, **described))(*inputs)
    assert_close(out, inputs[2].repeat_interleave(2, 1))


@pytest.mark.parametrize("length", [257, 512, 4096, 8191])
def test_no_two_compiled_strips_are_equally_tall(length, monkeypatch):
    """Inductor would make the masks of all such strips at once."""
    asked = request(*inputs_of(length, 8))
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    heights = [last - first for first, last, _, _ in bounds_from_shape(asked, 256)]
    assert (sum(heights), len(set(heights))) == (length, len(heights))
    assert 100 < min(heights) < max(heights) < 320


def test_a_bias_can_be_trained_alone():
    served("A100", [x.detach() for x in inputs_of()], **MASKS["t5"](9))


def test_a_large_bias_keeps_its_differences_in_half_precision():
    bias = t5()
    bias.table.weight.data += 500
    with torch.no_grad():
        served("A100", inputs_of(), positional=bias)


@pytest.mark.parametrize("mask", ["padded", "window", "documents", "alibi", "t5"])
def test_without_flex_attention_a_long_mask_goes_to_the_fused_kernel_in_strips(mask):
    calls = served("RTX 4090 on Windows", inputs_of(513, 8, torch.float32), **MASKS[mask](513))
    assert len(calls) == 2 * 3  # each is run again in the backward pass
    assert max(call.shapes[0][2] for call in calls) == 256
    assert mask != "window" or max(call.shapes[1][2] for call in calls) == 256 + 2


def test_t5_trains_with_dropout_in_strips_that_drop_the_same_weights_in_both_passes():
    query, key, _ = inputs_of(300, 8, torch.float32)
    value = torch.eye(300).repeat(2, 2, 1, 1).requires_grad_()
    with on_card("A100") as calls:
        weights = backend("auto").plan(as_if_on_cuda(query, key, value, positional=t5(), dropout=0.25))(
            query, key, value
        )
        weights.backward(upstream := torch.randn_like(weights))
    assert {call.kernel for call in calls} == {"efficient"}
    assert_close(value.grad, (weights.mT @ upstream).unflatten(1, (2, 2)).sum(2))


@pytest.mark.parametrize("mask", ["causal", "t5"])
def test_the_choice_is_made_inside_one_compiled_graph(mask, monkeypatch):
    torch.compiler.reset()
    inputs = inputs_of(dtype=torch.float32)
    asked = request(*inputs, **MASKS[mask](9))
    asked, asks = replace(asked, device=torch.device("cuda")), []
    monkeypatch.setattr(torch.backends.cuda, "can_use_flash_attention", lambda call: asks.append(call) or True)
    monkeypatch.setattr(torch.backends.cuda, "can_use_efficient_attention", lambda call: True)
    monkeypatch.setattr(torch.backends.cuda, "can_use_cudnn_attention", lambda call: False)
    monkeypatch.setattr(torch, "empty", lambda *shape, device=None, empty=torch.empty, **rest: empty(*shape, **rest))
    flash = backend("flash")
    name = torch.compile(lambda x: (x + 1, flash.kernel_name(asked)), fullgraph=True, backend="eager")(inputs[0])[1]
    assert asks
    assert name == flash.kernel_name(asked)
