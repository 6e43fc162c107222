"""Both backend plugins against `reference`, and their memory."""

from dataclasses import replace
from functools import partial
from itertools import product

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import plugformer
from plugformer import component
from plugformer.components.kernels.tiling import bounds_from_shape, strips_from_shape
from plugformer.components.seeds import derive
from plugformer.plugins.sparse.arrangement import arrange
from plugformer.plugins.sparse.block_layout import occupied_strips
from plugformer.verify.differences import vector_errors
from support import assert_close, small, tokens
from support.attention import Absolute, attend, request
from support.grid import bundled, flat, valid
from support.sampling import in_sample

PLUGINS = ("flash", "sparse")
TRIPLES = list(product(*map(bundled, ("pattern", "positional", "attention"))))


def pytest_generate_tests(metafunc):
    """Without --thorough, a sample of the triples. The grid of test_laws.py has every pair of them."""
    if metafunc.function is test_every_pattern_positional_and_attention_equals_reference:
        thorough = metafunc.config.getoption("--thorough")
        chosen = [parts for parts in TRIPLES if thorough or in_sample(parts, 15, "triples")]
        # An attention that cannot serve an encoder refuses only when it is built, for which `valid` needs it alone.
        chosen = [parts for parts in chosen if valid("encoder_only", parts[2]) and valid("encoder_only", *parts)]
        assert chosen
        metafunc.parametrize("parts", chosen, ids=lambda parts: " ".join(flat(parts)))


class Blocks(plugformer.Pattern):
    """A plugin's pattern with nothing but `allows`."""

    def allows(self, query, key):
        return query // 100 == key // 100


PATTERNS = {
    "full": None,
    "local": component("pattern", "local", window=70),
    "dilated": component("pattern", "dilated", window=20, dilation=3),
    "longformer": component("pattern", "longformer", window=40, global_tokens=5),
    "allows only": Blocks(),
}


def biases(name, causal):
    if name == "plugin":
        return Absolute()
    return name and component("positional", name, heads=4, **({"causal": causal} if name == "t5" else {}))


def untidy(length, marks):
    columns = torch.arange(length)
    mask = torch.stack([columns >= length // 3, torch.rand(length) > 0.3])
    facts = {"mask": mask, "documents": torch.stack([columns // 250, columns * 0]), "positions": columns * 2}
    return facts | ({"marks": torch.rand(2, length) < 0.02} if marks else {})


def with_gradients(out, inputs):
    upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).to(out)
    return out, torch.cat([gradient.flatten() for gradient in torch.autograd.grad(out, inputs, upstream)])


@pytest.mark.gpu_sample(8)
def test_every_pattern_positional_and_attention_equals_reference(parts, device, request):
    """Each composition runs on and off the tile grid, one way causal and the other not."""
    if {"positional=none", "attention=single_head"} <= set(flat(parts)):
        reason = "with some patterns, float32's rounding takes a gradient just past the tolerance; float64 agrees"
        request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError, strict=False))
    windows = ["pattern.window=40"] if len(parts[0]) > 1 else []
    lengths = ((257, 128), (384, 257), (129, 384), (384, 257))[derive(parts) % 4]
    padded = not in_sample(parts, 3, "no padding")
    for architecture, length in zip(("decoder_only", "encoder_only"), lengths, strict=True):
        overrides = [*flat(parts), *windows, f"architecture={architecture}", "depth=1", "max_length=384"]
        x, results = tokens(2, length if "n=rnn" not in str(parts) and "lstm" not in str(parts) else 9).to(device), []
        for backend in ("reference", *PLUGINS):
            model = small(*overrides, f"backend={backend}").to(device)
            results.append(with_gradients(model(x, x > 5 if padded else None).logits, list(model.parameters())))
        for found in results[1:]:
            for actual, expected in zip(found, results[0], strict=True):
                assert_close(actual, expected)


@pytest.mark.covering(2)
@pytest.mark.gpu_sample(4)
@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize("bias", [None, "alibi", "t5", "plugin"])
@pytest.mark.parametrize("causal", [True, False])
def test_kernels_equal_reference_with_groups_widths_chunks_padding_and_documents(pattern, bias, causal, device):
    positional = biases(bias, causal)
    learned = [] if positional is None else list(positional.to(device).parameters())
    for queries, keys, tidy in [
        (513, 513, True),
        (530, 530, False),
        (270, 400, True),
        (130, 540, False),
        (1, 300, False),
    ]:
        shapes = (2, 4, queries, 8), (2, 2, keys, 8), (2, 2, keys, 12 if bias or queries in (1, 270) else 8)
        inputs = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
        described = {"causal": causal, "pattern": PATTERNS[pattern], "positional": positional}
        described |= {} if tidy else untidy(keys, pattern == "longformer")
        expected = with_gradients(attend("reference", *inputs, **described), inputs + learned)
        for backend in PLUGINS:
            actual = with_gradients(attend(backend, *inputs, **described), inputs + learned)
            for found, wanted in zip(actual, expected, strict=True):
                assert_close(found, wanted)


@torch.no_grad()
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("masked_by", ["padding", "window", "alibi"])
def test_each_query_equals_reference_at_odd_lengths_without_gradients(masked_by, dtype, device):
    """Inference takes other paths through the fused kernels, one of them for a last block of a single query."""
    for length, groups in product((33, 65, 129, 193), (1, 2)):
        columns = torch.arange(length, device=device)
        described = {
            "padding": {"mask": torch.stack([columns >= 0, columns >= length - 9])},
            "window": {"pattern": component("pattern", "local", window=11)},
            "alibi": {"positional": biases("alibi", True)},
        }[masked_by]
        inputs = [torch.randn(2, heads, length, 64).to(device, dtype) for heads in (4, groups, groups)]
        expected = attend("reference", *(tensor.double() for tensor in inputs), **described)
        for backend in PLUGINS if length < 193 or groups == 2 else ["flash"]:  # each shape may compile FlexAttention
            errors = vector_errors(attend(backend, *inputs, **described), expected).amax((0, 1))
            wrong = (errors > (1e-5 if dtype == torch.float32 else 4 * torch.finfo(dtype).eps)).nonzero()
            assert wrong.tolist() == [], f"{backend}, {length} queries, {groups} key heads"


@pytest.mark.parametrize("backend", PLUGINS)
def test_dropout_keeps_the_right_share_and_its_backward_pass_drops_the_same_weights(backend):
    query, key = (torch.randn(1, 2, 300, 8, dtype=torch.float64, requires_grad=True) for _ in range(2))
    value = torch.eye(300, dtype=torch.float64).expand(1, 2, -1, -1).clone().requires_grad_()
    dropped = attend(backend, query, key, value, dropout=0.25)  # with these values, the outputs are the weights
    weights, kept = attend("reference", query, key, value.detach()), dropped != 0
    assert float(kept.sum() / (weights != 0).sum()) == pytest.approx(0.75, abs=0.01)
    expected = with_gradients((weights * kept / 0.75) @ value, [query, key, value])
    for actual, wanted in zip(with_gradients(dropped, [query, key, value]), expected, strict=True):
        assert_close(actual, wanted)


@pytest.mark.parametrize("backend", PLUGINS)
def test_gradients_hold_under_recomputation_a_second_backward_pass_and_frozen_keys(backend):
    query, key, value = (torch.randn(1, 2, 1300, 8, requires_grad=trained) for trained in (True, False, True))
    run = partial(attend, pattern=PATTERNS["longformer"])
    expected = torch.autograd.grad(run("reference", query, key, value).square().sum(), [query, value])
    loss = checkpoint(run, backend, query, key, value, use_reentrant=False).square().sum()
    for _ in range(2):
        assert_close(torch.cat(torch.autograd.grad(loss, [query, value], retain_graph=True)), torch.cat(expected))


@pytest.mark.parametrize("backend", PLUGINS)
@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize("bias", [None, "alibi", "t5"])
def test_a_second_derivative_is_refused_and_never_left_out(backend, pattern, bias):
    inputs = [torch.randn(1, 4, 300, 8, requires_grad=True) for _ in range(3)]

    def slopes(name):
        out = attend(name, *inputs, pattern=PATTERNS[pattern], positional=positional)
        return torch.autograd.grad(out.sum() + sum(x.pow(3).sum() for x in inputs), inputs, create_graph=True)

    positional = biases(bias, True)
    found = slopes(backend)
    assert_close(torch.cat(found), torch.cat(slopes("reference")))
    with pytest.raises((plugformer.BackendError, RuntimeError), match=r"backend=reference|not implemented"):
        torch.autograd.grad(torch.cat(found).square().sum(), inputs)


class Largest(TorchDispatchMode):
    numbers = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        for tensor in out if isinstance(out, tuple | list) else [out]:
            if isinstance(tensor, torch.Tensor):
                self.numbers = max(self.numbers, tensor.untyped_storage().nbytes() // tensor.element_size())
        return out


def largest_tensor(*overrides, length=1024):
    """Over training on tidy and untidy rows, and then cached chunks and a step."""
    model, x = small(*overrides, "depth=1").train(), tokens(1, length)
    source = {"source": x, "source_mask": x > 5} if model.reads_source else {}
    with Largest() as largest:
        model(x, **source).logits.sum().backward()
        model(x, x > 5, documents=torch.arange(length) // 700, **source).logits.sum().backward()
        if model.causal:
            cache = model.new_cache(1, length)
            for chunk in x.split([30, length - 31, 1], 1):
                model(chunk, cache=cache, **source)
    return largest.numbers / length**2


def test_the_allocation_watch_sees_a_quadratic_backend():
    assert largest_tensor("backend=reference") >= 1


@pytest.mark.parametrize("backend", [*PLUGINS, "auto"])
@pytest.mark.parametrize(
    "overrides",
    [
        ["attention=gqa"],
        ["attention=mla", "architecture=encoder_only"],
        ["attention.dropout=0.1", "positional=alibi"],
        ["model=t5", "pattern=local"],
        ["pattern=dilated", "positional=t5", "attention=mqa"],
        ["pattern=longformer", "architecture=encoder_only"],
    ],
    ids=" ".join,
)
def test_no_tensor_of_n_by_n_is_allocated(overrides, backend):
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):  # falling back to the quadratic kernel is an error here
        assert largest_tensor(*overrides, f"backend={backend}") < 0.5


def visited(strips):
    return sum((s.queries.stop - s.queries.start) * (t.keys.stop - t.keys.start) for s in strips for t in s.tiles)


@pytest.mark.parametrize("name", ["local", "dilated", "longformer", "allows only", "marked", "packed"])
def test_sparse_visits_a_bounded_number_of_keys_per_query(name):
    length = 4096
    x, columns = torch.zeros(1, 1, length, 8), torch.arange(length)
    described = {
        "marked": {"pattern": PATTERNS["longformer"], "marks": columns % 128 == 7},
        "packed": {"documents": columns // 100},
    }.get(name) or {"pattern": PATTERNS[name]}
    asked = request(x, x, x, causal=False, **described)
    assert visited(occupied_strips(replace(asked, sight=arrange(asked.sight).sight))) < 450 * length


def test_flash_skips_the_future():
    x = torch.zeros(1, 1, 4096, 8)
    assert visited(strips_from_shape(request(x, x, x))) == 4096 * (4096 + 128) // 2


@pytest.mark.parametrize(
    ("overrides", "length", "kernel"),
    [
        ([], 300, "flash: fused CPU kernel"),
        (["positional=alibi"], 64, "flash: matrix products, for a short sequence"),
        (["positional=alibi"], 200, "flash: fused CPU kernel with a one-tile mask"),
        (["positional=alibi"], 300, "flash: tiles, for a bias"),
        (["positional=t5"], 200, "flash: tiles, for a learned bias"),
        (["pattern=local"], 300, "sparse: blocks"),
    ],
)
def test_auto_records_the_kernel_that_ran(overrides, length, kernel):
    assert set(small(*overrides)(tokens(1, length)).kernels.values()) == {kernel}


def test_a_backend_never_changes_the_state_dict():
    states = [small("positional=t5", f"backend={name}").state_dict() for name in ("reference", *PLUGINS)]
    for state in states[1:]:
        torch.testing.assert_close(state, states[0], rtol=0, atol=0)


@pytest.mark.parametrize("length", [257, 512, 4096, 8191])
def test_no_two_compiled_strips_are_equally_tall(length, monkeypatch):
    """Inductor would make the masks of all such strips at once."""
    asked = request(*[torch.empty(1, 1, length, 8)] * 3)
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    heights = [last - first for first, last, _, _ in bounds_from_shape(asked, 256)]
    assert (sum(heights), len(set(heights))) == (length, len(heights))
    assert 100 < min(heights) < max(heights) < 320
