"""The parts of the CUDA paths that a CPU can run."""

from dataclasses import replace

import pytest
import torch
from torch.nn.attention import SDPBackend

from plugformer import component
from plugformer.plugins.flash import fused
from plugformer.plugins.sparse import flex
from plugformer.plugins.sparse.arrangement import arrange
from plugformer.plugins.sparse.mask_cache import cached_mask
from support import assert_close
from support.attention import attend, backend, request

CUDNN, FLASH, EFFICIENT = SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION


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


@pytest.mark.parametrize(
    ("described", "generation", "kernels"),
    [
        ({}, 9, [CUDNN, FLASH]),
        ({}, 8, [FLASH]),
        ({}, 7, [EFFICIENT]),
        ({"queries": 1}, 9, [FLASH]),
        ({"width": 192}, 9, [FLASH]),
        ({"width": 256}, 9, [EFFICIENT]),
        ({"dtype": torch.float32}, 9, [EFFICIENT]),
        ({"causal": False, "mask": torch.arange(1024) > 0}, 9, [EFFICIENT]),
    ],
)
def test_the_choice_of_cuda_kernel(described, generation, kernels):
    assert fused.cuda_kernels(as_if_on_cuda(**described), generation) == kernels


@pytest.mark.parametrize(
    ("described", "chosen"),
    [
        ({}, "flash"),
        ({"queries": 1, "pattern": component("pattern", "local")}, "flash"),
        ({"pattern": component("pattern", "local")}, "sparse"),
        ({"positional": component("positional", "alibi", heads=4)}, "sparse"),
        ({"mask": torch.arange(1024) > 0}, "sparse"),
        ({"positional": component("positional", "alibi", heads=4), "dropout": 0.1}, "flash"),
    ],
)
def test_on_cuda_auto_prefers_fused_kernels_then_flex(described, chosen):
    assert backend("auto").choose(as_if_on_cuda(**described)) == chosen


@pytest.mark.parametrize("bias", [False, True])
def test_grouped_heads_for_the_efficient_kernel_equal_reference(bias):
    inputs = torch.randn(2, 6, 9, 8), torch.randn(2, 2, 9, 8), torch.randn(2, 2, 9, 8)
    described = {"mask": torch.arange(9) < torch.tensor([[9], [5]])}
    described["positional"] = component("positional", "alibi", heads=6) if bias else None
    call = replace(fused.plan(request(*inputs, **described)).__self__, kernels=[EFFICIENT, SDPBackend.MATH])
    assert_close(call.attend(*inputs), attend("reference", *inputs, **described))
