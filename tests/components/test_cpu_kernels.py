"""The CPU's faster forms against the formulas that they stand in for, in float64."""

import pytest
import torch
import torch.nn.functional as F

import plugformer
from plugformer.components.kernels import cross_entropy, matmul
from support import assert_close, small, tokens

needs_onednn = pytest.mark.skipif(not hasattr(torch.ops.mkldnn, "_linear_pointwise"), reason="no oneDNN")


def with_gradients(function, inputs, order=1):
    """The output, then the gradients of a fixed mix of it, then those of the gradients' squares."""
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    out = function(*inputs)
    mix = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out.dtype)
    first = torch.autograd.grad((out * mix).sum(), inputs, create_graph=order == 2)
    if order == 1:
        return [out, *first]
    return torch.autograd.grad(sum(g.square().sum() for g in first) + out.sum(), inputs)


def assert_same_function(ours, formula, *inputs, order=1):
    expected = with_gradients(formula, [tensor.double() for tensor in inputs], order)
    for actual, wanted in zip(with_gradients(ours, inputs, order), expected, strict=True):
        assert_close(actual.double(), wanted)


@pytest.fixture(params=[matmul.for_intel, matmul.for_amd, matmul.for_older_amd], ids=["intel", "amd", "older amd"])
def each_processor(request, monkeypatch):
    """Every rule runs on any x86 processor. Here they apply at every size."""
    monkeypatch.setattr(matmul, "RULE", request.param)
    monkeypatch.setattr(matmul, "LARGE_WEIGHT", 1)


@needs_onednn
@torch.no_grad()
@pytest.mark.covering
@pytest.mark.parametrize("rows", [1, 4, 12, 13, 41, 128])
@pytest.mark.parametrize("outputs", [1, 7, 32, 53])
def test_every_matmul_kernel_takes_any_layout(each_processor, rows, outputs):
    def layouts(*shape):
        plain, wide = torch.randn(shape), torch.randn(*shape[:-1], 2 * shape[-1] + 1)
        flipped = torch.randn(shape[::-1]).permute(*range(len(shape))[::-1])
        return plain, flipped, wide[..., 1::2], wide[..., 1 : shape[-1] + 1], plain[..., :1].expand(shape)

    for x in (*layouts(1, rows, 24), torch.randn(24)):
        for weight in layouts(outputs, 24):
            for bias in (None, *layouts(outputs)[1:]):
                expected = x.double() @ weight.double().T + (0 if bias is None else bias)
                actual = matmul.linear(x, weight, bias)
                assert actual.is_contiguous()
                torch.testing.assert_close(actual.double(), expected, rtol=0, atol=1e-4)


@needs_onednn
@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("outputs", [8, 40])
def test_the_gradients_of_a_matmul(each_processor, outputs, order):
    inputs = torch.randn(3, 5, 24), torch.randn(outputs, 24), torch.randn(outputs)
    assert_same_function(lambda *t: matmul.linear(*t).tanh_(), lambda *t: F.linear(*t).tanh(), *inputs, order=order)


@needs_onednn
@pytest.mark.slow
@pytest.mark.parametrize("outputs", [7, 24, 53])
def test_a_compiled_matmul_keeps_onednn_in_both_passes(monkeypatch, outputs):
    torch.compiler.reset()
    monkeypatch.setattr(matmul, "RULE", matmul.for_amd)
    monkeypatch.setattr(matmul, "LARGE_WEIGHT", 1)
    ours = torch.compile(lambda *t: matmul.linear(*t).tanh_(), fullgraph=True, backend="aot_eager")
    inputs = torch.randn(3, 5, 24), torch.randn(outputs, 24), torch.randn(outputs)
    assert_same_function(ours, lambda *t: F.linear(*t).tanh(), *inputs)
    with torch.profiler.profile() as profile:
        ours(*(x.clone().requires_grad_() for x in inputs)).sum().backward()
    assert [event.name for event in profile.events()].count("mkldnn::_linear_pointwise") == 3
    exported = torch.export.export(plugformer.Linear(24, outputs), inputs[:1])
    assert "onednn" not in str(exported.graph)


@needs_onednn
@torch.no_grad()
def test_a_matmul_sees_a_weight_that_changed_behind_its_back(each_processor):
    layer, x = plugformer.Linear(24, 32), torch.randn(50, 24)
    layer(x)
    layer.weight.data.normal_()
    assert_close(layer(x), x @ layer.weight.T)


@needs_onednn
@pytest.mark.parametrize("overrides", [("model=gpt2",), ("attention=gqa", "attention.qk_norm=true"), ("model=palm",)])
def test_a_model_on_the_fast_paths_equals_itself_in_float64(each_processor, overrides):
    model, x, results = small(*overrides), tokens(2, 9), []
    for dtype in (torch.float32, torch.float64):
        logits = model.to(dtype)(x).logits
        gradients = torch.autograd.grad(logits.square().sum(), list(model.parameters()))
        results.append((logits.double(), torch.cat([gradient.flatten() for gradient in gradients]).double()))
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected)


@needs_onednn
def test_function_transforms_and_autocast_still_work(each_processor):
    model, x = small("backend=reference", "depth=1"), tokens(2, 9)
    weights = dict(model.named_parameters())

    def total(weights):
        return torch.func.functional_call(model, weights, x).logits.square().sum()

    expected = torch.autograd.grad(total(weights), list(weights.values()))
    for actual, wanted in zip(torch.func.grad(total)(weights).values(), expected, strict=True):
        assert_close(actual, wanted)
    with torch.autograd.forward_ad.dual_level():
        duals = {
            name: torch.autograd.forward_ad.make_dual(w, g)
            for (name, w), g in zip(weights.items(), expected, strict=True)
        }
        slope = torch.autograd.forward_ad.unpack_dual(total(duals)).tangent
    assert_close(slope, sum(gradient.square().sum() for gradient in expected))
    with torch.autocast("cpu", torch.bfloat16):
        assert model(x).logits.dtype == torch.bfloat16


@needs_onednn
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize(("spread", "order"), [(1, 1), (30, 1), (1, 2)])
def test_chunked_entropy(each_processor, smoothing, spread, order):
    """At a spread of 30, most targets' probabilities underflow."""
    targets, settings = tokens(21), cross_entropy.Settings(smoothing, chunk_rows=8)

    def formula(*inputs):
        return F.cross_entropy(F.linear(*inputs), targets, reduction="sum", label_smoothing=smoothing)

    inputs = torch.randn(21, 6), spread * torch.randn(50, 6), torch.randn(50)
    assert_same_function(
        lambda *t: cross_entropy.linear_sums(*t, targets, settings).loss, formula, *inputs, order=order
    )
