"""The `fla` scan, with the library's own kernels. On the simulated card they run in Triton's interpreter."""

from dataclasses import replace
from importlib.util import find_spec

import pytest
import torch
import torch.nn.functional as F

import plugformer
from plugformer.components.scans import Chunked, Recurrent, choose_scan, prepared
from plugformer.conformance import checks, kernel_laws
from plugformer.plugins.fla import kernels
from plugformer.plugins.fla.scan import FlashLinearAttention, triton_fault
from plugformer.verify.backends import compare_scan
from simulated_card import KERNELS
from support import assert_close, gradients_of, small, tokens
from support.recurrences import wide_recurrence
from support.waits import step_without_waits

MIXERS = ["gated_delta", "mamba2"]
FLA = FlashLinearAttention()
with_and_without_beta = pytest.mark.parametrize("delta", [False, True], ids=["no beta", "beta"])


@pytest.fixture
def library():
    if torch.cuda.get_device_capability()[0] < 8:
        pytest.skip("the kernels need Ampere or later")
    if find_spec("fla") is None:
        pytest.skip("flash-linear-attention is not installed")
    import triton

    if reason := triton_fault(triton.__version__, torch.cuda.get_device_capability()[0], gradients=True):
        pytest.skip(reason)
    return kernels.library()


def recurrence(delta, length=70, keys=64, values=32, rows=1, key_heads=1, decay=0.1, beta=1, every=None, padding=0):
    """In the types that the mixers give: Gated DeltaNet keeps its keys in float32, and Mamba-2 its values."""
    query, key = F.normalize(torch.randn(2, rows, key_heads, length, keys), dim=-1)
    value, columns = torch.randn(rows, 2, length, values), torch.arange(length, device="cuda").expand(rows, -1)
    tensors = [query, key, value.bfloat16()] if delta else [query.bfloat16(), key.bfloat16(), value]
    tensors += [-decay * torch.rand(rows, 2, length), beta * torch.rand(rows, 2, length) if delta else None]
    tensors += [torch.randn(rows, 2, keys, values)]
    given = plugformer.Recurrence(*(None if tensor is None else tensor.cuda() for tensor in tensors))
    mask = (columns >= padding) & (columns < length - padding) if padding else None
    return prepared(given, mask, columns % every == 3 if every else None, "the test")


def assert_both_passes_build(given):
    """A kernel that ptxas rejects raises, and so does one that needs more shared memory than the card has."""
    inputs = [tensor.requires_grad_() for tensor in given.tensors().values()]
    out, state = FLA(given)
    gradients = torch.autograd.grad(out.sum() + state.sum(), inputs)
    assert [gradient.shape for gradient in gradients] == [tensor.shape for tensor in inputs]


def assert_gives_the_recurrence(scan, given):
    """bfloat16 rounds by up to 0.4%, and the kernels round several times."""
    compared = compare_scan(scan, given)
    for name, actual, expected in (*compared.results, *compared.gradients()):
        assert actual.shape == expected.shape
        assert (actual.float() - expected.float()).norm() <= 0.02 * expected.float().norm() + 1e-4, name


CASES = {
    "whole chunks": {"length": 128, "key_heads": 2},
    "two tokens": {"length": 2},
    "documents": {"every": 29, "rows": 2},
    "tiny documents": {"every": 4},
    "padding": {"padding": 9},
    "strong decay": {"decay": 30},
    "beta up to 2": {"beta": 2},
    "odd widths": {"keys": 5, "values": 7},
    "wide": {"keys": 130, "values": 130, "length": 20},
}


@pytest.mark.cuda
@with_and_without_beta
@pytest.mark.parametrize("case", [pytest.param(c, marks=[pytest.mark.ci] if c == "odd widths" else []) for c in CASES])
def test_outputs_and_gradients_are_the_recurrences(case, delta, library):
    given = recurrence(delta, **CASES[case])
    assert FLA.declines(given) is None
    assert_gives_the_recurrence(FLA, given)


WIDER = {
    "GLA": {"channels": True},
    "KDA": {"channels": True, "delta": True},
    "RWKV-7": {"channels": True, "low_rank": True},
    "DeltaProduct": {"writes": 2, "delta": True},
    "the rest": {"writes": 3, "delta": True, "low_rank": True},
}


def wider(case, length=70, **sizes):
    given = wide_recurrence(length, rows=1, heads=2, key_heads=1, **WIDER[case], **sizes)
    return given.map(lambda name, tensor: tensor.to("cuda", torch.bfloat16 if name == "value" else torch.float32))


@pytest.mark.cuda
@pytest.mark.parametrize("case", WIDER)
def test_it_gives_the_wider_recurrences_under_strong_decay_with_padding_and_documents(case, library):
    given, columns = wider(case), torch.arange(70, device="cuda")[None]
    if given.log_decay.ndim == 4:
        given.log_decay[..., :4] = torch.tensor([0, -20, -1000, -torch.inf])
    given = prepared(given, columns % 11 != 2, columns % 29 == 20, "the test")
    assert FLA.declines(given) is None
    assert_gives_the_recurrence(FLA, given)


@pytest.mark.cuda
@pytest.mark.parametrize(
    "case", [pytest.param(c, marks=[pytest.mark.ci] if c == "DeltaProduct" else []) for c in WIDER]
)
def test_auto_gives_the_gradient_of_a_decay_that_is_strong_everywhere(case, library):
    """With weak decays among them, their larger gradients would hide an error in the others."""
    scans, given = {"recurrent": Recurrent(), "chunked": Chunked(), "fla": FLA}, wider(case, 20)
    given = replace(given, log_decay=given.log_decay - 4.5)
    assert choose_scan(scans, "auto", given, "the test") == "fla"
    learnt = replace(given, log_decay=given.log_decay.clone().requires_grad_())
    chosen = choose_scan(scans, "auto", learnt, "the test")
    assert_gives_the_recurrence(scans[chosen], given)
    assert (chosen == "fla") == (case in ("GLA", "KDA"))


@pytest.mark.cuda
@pytest.mark.parametrize("case", ["RWKV-7", "DeltaProduct"])
def test_rounding_is_not_given_as_the_gradient_of_a_strong_decay(case, library):
    given = wider(case, 20)
    assert_gives_the_recurrence(FLA, replace(given, log_decay=given.log_decay - 20))


@pytest.mark.cuda
@pytest.mark.builds_kernels
@pytest.mark.parametrize("case", ["GLA", "KDA", "RWKV-7"])
@pytest.mark.parametrize("width", [64, 256])
def test_the_wider_kernels_build_for_the_card(width, case, library):
    assert_both_passes_build(wider(case, keys=width, values=width))


@pytest.mark.cuda
def test_its_operators_take_a_low_rank_term_in_one_graph(library):
    torch.compiler.reset()
    compiled = torch.compile(lambda given: FLA(given), fullgraph=True, dynamic=True, backend="aot_eager")
    assert_gives_the_recurrence(compiled, wider("the rest", 9))


@pytest.mark.cuda
@pytest.mark.parametrize("mixer", ["gla", "kimi_delta"])
def test_a_step_with_a_decay_for_each_channel_takes_it_and_never_waits(mixer, library, tmp_path):
    trainer, loss = step_without_waits(tmp_path, "packed", f"attention={mixer}")
    assert trainer.kernels == ["scan: fla"] and loss.isfinite()


@pytest.mark.cuda
@pytest.mark.slow
def test_it_passes_the_laws_of_scans(library, monkeypatch):
    if KERNELS:  # the interpreter takes minutes for each of the long ones
        monkeypatch.setattr(kernel_laws, "WIDER_SCANS", kernel_laws.WIDER_SCANS[:1])
    assert [check() for check in checks("scan=fla", device="cuda", dtype=torch.bfloat16)] == [None, None]


@pytest.mark.cuda
@pytest.mark.parametrize(("given", "padded"), [((32, 16), (64, 32)), ((65, 33), (96, 64)), ((128, 64), (128, 64))])
def test_the_library_never_gets_widths_on_which_its_backward_pass_crashes(given, padded, library, monkeypatch):
    """Those are odd ones, keys under 64 and values under 32. Only a real card would crash."""
    seen, kernel = [], library.chunk_simple_gla

    def watched(query, key, value, *others, **named):
        seen.append((key.shape[3], value.shape[3]))
        return kernel(query, key, value, *others, **named)

    monkeypatch.setattr(library, "chunk_simple_gla", watched)
    FLA(recurrence(False, 2, *given))
    assert seen == [padded]


@pytest.mark.cuda
@pytest.mark.builds_kernels
@with_and_without_beta
@pytest.mark.parametrize(("keys", "values"), [(32, 32), (256, 256)])
def test_both_passes_build_for_the_card(keys, values, delta, library):
    assert_both_passes_build(recurrence(delta, keys=keys, values=values))


@pytest.mark.cuda
@with_and_without_beta
def test_its_operators_give_the_recurrence_in_one_graph_at_any_length(delta, library):
    torch.compiler.reset()
    compiled = torch.compile(lambda given: FLA(given), fullgraph=True, dynamic=True, backend="aot_eager")
    assert_gives_the_recurrence(compiled, recurrence(delta, 70, keys=20, values=12, every=29))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_gives_the_recurrence(compiled, recurrence(delta, 9, keys=20, values=12, every=29))


@pytest.mark.cuda
@pytest.mark.parametrize("mixer", MIXERS)
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_a_model_takes_it_in_bfloat16_alone(mixer, compiled, library):
    torch.compiler.reset()
    model = small(f"attention={mixer}", "depth=1", "heads=2").cuda()
    ids, documents = tokens(1, 20).cuda(), torch.arange(20).cuda() // 7
    exact = model(ids, documents=documents)
    with torch.autocast("cuda", torch.bfloat16):
        forward = torch.compile(model, fullgraph=True, backend="aot_eager") if compiled else model
        mixed = forward(ids, documents=documents)
    assert [set(out.kernels.values()) for out in (exact, mixed)] == [{"scan: chunked"}, {"scan: fla"}]
    assert_close(mixed.logits.float(), exact.logits, 0.05)
    assert_close(*(gradients_of(out.logits.float().square().sum(), model) for out in (mixed, exact)), 0.05)


@pytest.mark.cuda
@pytest.mark.parametrize("mixer", MIXERS)
@pytest.mark.parametrize(
    ("batches", "compiled"),
    [("packed", False), ("padded", False), pytest.param("packed", True, marks=pytest.mark.slow)],
)
def test_a_step_takes_it_and_never_waits(mixer, batches, compiled, library, tmp_path):
    trainer, loss = step_without_waits(tmp_path, batches, f"attention={mixer}", f"compile={compiled}")
    assert trainer.kernels == ["scan: fla"] and loss.isfinite()


@pytest.mark.cuda
@with_and_without_beta
def test_a_second_derivative_is_refused_since_it_would_be_wrong(delta, library):
    given = recurrence(delta, 2)
    key = given.key.requires_grad_()
    for result in FLA(given):
        with pytest.raises(plugformer.BackendError, match=r"attention\.kernel=chunked"):
            torch.autograd.grad(result.square().sum(), key, create_graph=True)


@pytest.mark.cuda
def test_it_declines_what_its_kernels_cannot_do(library):
    assert "up to 256 wide" in FLA.declines(recurrence(True, 2, keys=257))
    assert FLA.declines(recurrence(False, 2, keys=257)) is None
    assert "up to 256 wide" in FLA.declines(wider("RWKV-7", 2, keys=257))
    assert "65,535 heads" in FLA.declines(recurrence(False, 2, keys=1, values=1, rows=32_768))
    given, reasons = recurrence(True, 2), []

    def asking(key):
        reasons.append(FLA.declines(replace(given, key=key)))
        return Recurrent()(replace(given, key=key))[0].sum()

    torch.func.grad(asking)(given.key)
    assert "torch.func" in reasons[0]
    torch.use_deterministic_algorithms(True)
    try:
        assert "deterministic=true" in FLA.declines(given)
    finally:
        torch.use_deterministic_algorithms(False)


def test_asking_for_it_where_it_cannot_serve_gives_the_reason(device, monkeypatch):
    monkeypatch.setattr(kernels, "library", lambda: None)
    suits = device.type == "cuda" and torch.cuda.get_device_capability()[0] >= 8
    model = small("attention=gated_delta", "attention.kernel=fla").to(device, torch.bfloat16)
    with pytest.raises(plugformer.BackendError, match=r"plugformer\[fla\]" if suits else "from Ampere on"):
        model(tokens(1, 5).to(device))


@pytest.mark.parametrize(
    ("major", "triton", "without_gradients", "with_gradients"),
    [
        (8, "3.6.0", False, False),
        (9, "3.3.1", False, False),
        (9, "3.6.0", False, True),
        (9, "3.7.1+git", False, False),
        (10, "3.7.0", True, True),
        (12, "3.6.0", True, True),
        (12, "3.8.0", False, False),
    ],
)
def test_a_triton_that_miscompiles_it_is_known(major, triton, without_gradients, with_gradients):
    faults = [triton_fault(triton, major, gradients) is not None for gradients in (False, True)]
    assert faults == [without_gradients, with_gradients]


@pytest.mark.cuda
@pytest.mark.parametrize("mixer", MIXERS)
def test_a_run_on_hopper_with_an_old_triton_trains_with_the_chunks(mixer, monkeypatch, tmp_path):
    pytest.importorskip("fla")
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("only Hopper has this fault")
    kernels.library()
    monkeypatch.setattr("triton.__version__", "3.6.0")
    trainer, _ = step_without_waits(tmp_path, "packed", f"attention={mixer}")
    assert trainer.kernels == ["scan: chunked"]
    with torch.no_grad():
        assert FLA.declines(recurrence(mixer == "gated_delta")) is None
