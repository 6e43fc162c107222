"""FlexAttention as far as a CPU can run it: its rules, when it is chosen, and what happens if it does not compile."""

import warnings
from dataclasses import replace

import pytest
import torch
from torch._inductor.exc import InductorError

from plugformer import PluginWarning, ScoreMod, component
from plugformer.plugins.sparse import flex, flex_support
from plugformer.plugins.sparse.arrangement import arrange
from plugformer.plugins.sparse.backend import cached_mask
from plugformer.training.devices.activation_checkpointing import recompute_layers
from plugformer.training.devices.hardware import Hardware
from support import assert_close, gradients_of, small, tokens
from support.attention import attend, backend, request
from support.on_cuda import model_on


def as_if_on_cuda(length=1024, width=64, dtype=torch.bfloat16, queries=None, **described):
    x = torch.zeros(1, 4, length, width, dtype=dtype)
    return replace(request(x[:, :, -(queries or length) :], x, x, **described), device=torch.device("cuda"))


@torch.no_grad()
@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize(
    ("pattern", "bias", "causal", "facts", "queries"),
    [
        ("local", "alibi", True, (), 300),
        ("local", "t5", False, ("positions",), 300),
        ("dilated", "t5", True, ("mask", "documents"), 300),
        ("longformer", None, False, ("mask", "marks"), 300),
        ("full", "alibi", True, (), 140),
        ("full", None, False, (), 300),
    ],
)
def test_flex_mask_and_score_functions_equal_reference(pattern, bias, causal, facts, queries):
    torch.compiler.reset()
    columns = torch.arange(300)
    known = {"mask": torch.rand(2, 300) > 0.2, "marks": torch.rand(2, 300) < 0.03}
    known |= {"documents": columns // 170, "positions": columns * 3}
    described = {"causal": causal, **{fact: known[fact] for fact in facts}}
    if pattern != "full":
        described["pattern"] = component("pattern", pattern, window=20)
    if bias:
        described["positional"] = component("positional", bias, heads=4, **({"causal": causal} if bias == "t5" else {}))
    inputs = torch.randn(2, 4, queries, 8), torch.randn(2, 2, 300, 8), torch.randn(2, 2, 300, 12)
    asked = request(*inputs, **described)
    arrangement = arrange(asked.sight)
    asked = replace(asked, sight=arrangement.sight)
    blocks = flex.block_mask(asked)
    assert_close(arrangement.around(flex.kernel(asked, blocks))(*inputs), attend("reference", *inputs, **described))
    assert pattern != "local" or not blocks.to_dense()[0, 0, 2, 0]


def test_block_masks_are_kept_only_when_columns_decide():
    pattern = component("pattern", "local")
    first = cached_mask(as_if_on_cuda(pattern=pattern), "test", object)
    assert cached_mask(as_if_on_cuda(pattern=pattern), "test", object) is first
    for change in ({"length": 512}, {"causal": False}, {"mask": torch.arange(1024) > 0}, {"queries": 300}):
        assert cached_mask(as_if_on_cuda(pattern=pattern, **change), "test", object) is not first


LOCAL = {"pattern": component("pattern", "local")}
ALIBI = {"positional": component("positional", "alibi", heads=4)}
T5 = {"positional": component("positional", "t5", heads=4, causal=True)}
WINDOWED = ("pattern=local", "pattern.window=9", "max_length=512")


@pytest.mark.parametrize(
    ("card", "described", "kernel"),
    [
        ("A100", {}, "flash: fused FlashAttention"),
        ("A100", {"queries": 1, **LOCAL}, "flash: fused efficient"),
        ("A100", LOCAL, "sparse: FlexAttention"),
        ("A100", ALIBI, "sparse: FlexAttention"),
        ("A100", {"mask": torch.arange(1024) > 0}, "sparse: FlexAttention"),
        ("A100", {**ALIBI, "dropout": 0.1}, "flash: fused efficient kernel with a mask in strips"),
        ("A100", T5, "flash: fused efficient kernel with a mask in strips"),
        ("A100", {**T5, **LOCAL}, "sparse: FlexAttention"),
        ("T4", {**LOCAL, "dtype": torch.float16}, "sparse: FlexAttention"),
        ("T4", LOCAL, "flash: fused efficient kernel in float32"),
        ("RTX 4090 on Windows", LOCAL, "flash: fused efficient"),
        ("RTX 4090 on Windows", {**LOCAL, "length": 8192}, "sparse: blocks, since FlexAttention needs Triton"),
    ],
)
def test_what_auto_takes(card, described, kernel, monkeypatch):
    with model_on(card, monkeypatch):
        assert backend("auto").kernel_name(as_if_on_cuda(**described)).startswith(kernel)


@pytest.mark.parametrize("extra", [{"score_mod": ScoreMod(lambda s, q, k: s)}, {"return_lse": True}], ids=min)
def test_it_serves_the_second_level_of_attention(extra, monkeypatch):
    with model_on("A100", monkeypatch):
        assert backend("auto").kernel_name(replace(as_if_on_cuda(), **extra)) == "sparse: FlexAttention"


def test_in_deterministic_mode_it_is_given_no_learned_bias(monkeypatch):
    with model_on("A100", monkeypatch), Hardware(torch.device("cpu"), torch.float32, deterministic=True).in_force():
        names = [backend("sparse").kernel_name(as_if_on_cuda(**bias)) for bias in (ALIBI, T5)]
    assert names == ["sparse: FlexAttention", "sparse: blocks"]


@pytest.mark.parametrize(
    ("card", "width", "tried"), [("A100", 128, True), ("A100", 192, False), ("RTX 3090", 64, False)]
)
def test_a_kernel_that_may_not_fit_joins_a_larger_graph_only_once_it_has_compiled_alone(
    card, width, tried, monkeypatch
):
    asked, sparse = as_if_on_cuda(**LOCAL), backend("sparse")
    asked = replace(asked, heads=replace(asked.heads, key_width=width))
    with model_on(card, monkeypatch):
        monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
        assert (sparse.kernel_name(asked) == "sparse: FlexAttention") == tried
        with flex_support.trying(asked):
            pass
        assert sparse.kernel_name(asked) == "sparse: FlexAttention"


def out_of_shared_memory(*arguments, **named):
    raise InductorError(RuntimeError("No valid triton configs. OutOfResources: shared memory, Required: 81920"), None)


@pytest.mark.parametrize(
    ("card", "compiled", "reason"),
    [
        ("T4", lambda function: out_of_shared_memory, "could not be compiled here .*shared memory"),
        ("A100", flex._compiled, "could not be compiled here .*turned off"),
        ("RTX 4090 on Windows", None, "needs Triton"),
    ],
    ids=["too large", "compiler off", "no Triton"],
)
def test_where_it_cannot_be_compiled_tiles_take_over_and_that_is_said_once(card, compiled, reason, monkeypatch):
    model, x = small(*WINDOWED, "backend=sparse"), tokens(1, 300)
    reference = small(*WINDOWED, "backend=reference")
    monkeypatch.setattr(flex, "_compiled", compiled)
    with model_on(card, monkeypatch), pytest.warns(PluginWarning, match=reason) as told:
        with torch.compiler.set_stance("force_eager"):
            outs = [model(x), model(x)]
        actual = gradients_of(outs[0].logits.sin().sum(), model)
    assert len(told) == 1
    assert {name.partition(",")[0] for out in outs for name in out.kernels.values()} == {"sparse: blocks"}
    assert "since FlexAttention" in outs[0].kernels["decoder.layers.0.attention"]
    assert_close(actual, gradients_of(reference(x).logits.sin().sum(), reference), 1e-4)


def test_a_backward_kernel_that_does_not_fit_fails_with_the_forward_pass(monkeypatch):
    """PyTorch compiles a backward pass when it first runs, by when it would be too late to take another way."""
    from torch._dynamo.backends.common import aot_autograd

    compiler = aot_autograd(fw_compiler=lambda graph, inputs: graph, bw_compiler=out_of_shared_memory)
    monkeypatch.setattr(flex, "_compiled", lambda function: torch.compile(function, backend=compiler, fullgraph=True))
    asked = as_if_on_cuda()
    with model_on("RTX 3090", monkeypatch), warnings.catch_warnings(action="ignore"):
        with flex_support.trying(asked):
            flex._run(lambda x: x.sin(), asked, torch.ones(3, requires_grad=True))
        assert "shared memory" in flex_support.obstacle(asked)


def test_it_can_be_differentiated_twice_over_with_retain_graph(monkeypatch):
    monkeypatch.setattr(flex, "_compiled", lambda function: torch.compile(function, backend="aot_eager"))
    x = torch.ones(3, requires_grad=True)
    total = flex._run(lambda x: (x @ torch.eye(3)).sin(), as_if_on_cuda(), x).sum()
    total.backward(retain_graph=True)
    total.backward()
    assert_close(x.grad, 2 * x.detach().cos())


def test_checkpointed_layers_share_one_block_mask(monkeypatch):
    model, x, made = small(*WINDOWED).train(), tokens(2, 300), []
    recompute_layers(model)
    monkeypatch.setattr(flex, "block_mask", made.append)
    monkeypatch.setattr(flex, "kernel", lambda asked, blocks: backend("reference").plan(asked))
    with model_on("A100", monkeypatch):
        model(x, x > 5).logits.sum().backward()
    assert len(made) == 1
