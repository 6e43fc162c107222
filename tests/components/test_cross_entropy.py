"""The chunked loss against its formula in float64."""

from contextlib import nullcontext

import pytest
import torch

import plugformer
from plugformer.components import fast_paths
from plugformer.components.kernels.cross_entropy import Settings, linear_sums
from plugformer.components.kernels.loss_chunks import chunk_rows
from support import assert_close
from support.allocations import LogitRows
from support.waits import waits_raising

ROWS, DIM, WORDS = 21, 8, 50
SETTINGS = {
    "plain": Settings(chunk_rows=8),
    "smoothing": Settings(smoothing=0.2, chunk_rows=8),
    "cap": Settings(cap=2.0, chunk_rows=8),
    "z": Settings(z=True, chunk_rows=8),
    "all": Settings(smoothing=0.2, cap=2.0, z=True, accuracy=True, chunk_rows=8),
}
each_setting = pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
# Eight roundings of each type.
TOLERANCES = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 2.0**-8, torch.bfloat16: 2.0**-5}


def problem(device, dtype=torch.float32, rows=ROWS):
    """x, W, b and the targets, of which every third is ignored."""
    tensors = torch.randn(rows, DIM), torch.randn(WORDS, DIM) / 2, torch.randn(WORDS)
    targets = torch.randint(WORDS, (rows,)).masked_fill(torch.arange(rows) % 3 == 1, plugformer.IGNORED)
    return *(tensor.to(device, dtype).requires_grad_() for tensor in tensors), targets.to(device)


def in_float64(*tensors):
    return [tensor.detach().cpu().double().requires_grad_() for tensor in tensors]


def formula(x, weight, bias, targets, settings):
    scored = targets.cpu() >= 0
    logits, targets = x[scored] @ weight.T + bias, targets.cpu()[scored]
    if settings.cap is not None:
        logits = settings.cap * (logits / settings.cap).tanh()
    log_total = logits.exp().sum(1).log()
    wanted = (1 - settings.smoothing) * torch.eye(len(weight)).double()[targets] + settings.smoothing / len(weight)
    loss = (wanted * (log_total[:, None] - logits)).sum()
    return loss, log_total.square().sum() if settings.z else None, (logits.argmax(1) == targets).sum()


def mixed(sums):
    """The two sums under weights of their own."""
    return 0.7 * sums[0] if sums[1] is None else 0.7 * sums[0] + 0.1 * sums[1]


def assert_follows_the_formula(function, inputs, targets, settings, tolerance):
    exact = in_float64(*inputs)
    sums, expected = function(*inputs, targets, settings), formula(*exact, targets, settings)
    assert sums.loss.dtype == torch.promote_types(inputs[1].dtype, torch.float32)
    ours = [*sums[: 1 + settings.z], *torch.autograd.grad(mixed(sums), inputs)]
    theirs = [*expected[: 1 + settings.z], *torch.autograd.grad(mixed(expected), exact)]
    with torch.no_grad():
        ours += function(*inputs, targets, settings)[: 1 + settings.z]
    for actual, wanted in zip(ours, [*theirs, *expected[: 1 + settings.z]], strict=True):
        assert_close(actual.cpu().double(), wanted, tolerance)


@each_setting
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_the_sums_and_their_gradients(device, dtype, settings):
    *inputs, targets = problem(device, dtype)
    assert_follows_the_formula(linear_sums, inputs, targets, settings, TOLERANCES[dtype])


@pytest.mark.ci
@pytest.mark.parametrize("name", ["plain", "all"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_under_autocast(device, dtype, name):
    def under_autocast(*arguments):
        with torch.autocast(device.type, dtype):
            return linear_sums(*arguments)

    *inputs, targets = problem(device)
    assert_follows_the_formula(under_autocast, inputs, targets, SETTINGS[name], TOLERANCES[dtype])


@pytest.mark.covering
@pytest.mark.parametrize("name", ["plain", "all"])
@pytest.mark.parametrize("small", [0, WORDS], ids=["in chunks", "fused"])
def test_compiled_as_one_graph(device, name, small, monkeypatch):
    monkeypatch.setattr("plugformer.components.kernels.cross_entropy.SMALL_VOCABULARY", small)
    torch.compiler.reset()
    compiled = torch.compile(linear_sums, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in (ROWS, 13):
        *inputs, targets = problem(device, rows=rows)
        assert_follows_the_formula(compiled, inputs, targets, SETTINGS[name], 1e-5)


@pytest.mark.cuda
def test_the_plain_path():
    *inputs, targets = problem("cuda")
    with fast_paths.restoring(), LogitRows(WORDS) as seen:
        fast_paths.turn_off({"the chunked loss": "a test"})
        assert_follows_the_formula(linear_sums, inputs, targets, SETTINGS["all"], 1e-5)
    assert seen.most >= ROWS


@each_setting
def test_second_derivatives_with_a_tied_weight(device, settings):
    def second(function, table, bias):
        total = mixed(function(table[:ROWS].tanh(), table, bias, targets, settings))
        first = torch.autograd.grad(total, (table, bias), create_graph=True)
        return torch.autograd.grad(sum(gradient.square().sum() for gradient in first), (table, bias))

    _, *inputs, targets = problem(device)
    for actual, expected in zip(second(linear_sums, *inputs), second(formula, *in_float64(*inputs)), strict=True):
        assert_close(actual.cpu().double(), expected)


@pytest.mark.parametrize("name", ["plain", "z"])
def test_float16_keeps_the_gradients_of_unlikely_words(device, name):
    """Their probability is 2e-9, and float16's least number is 6e-8. Under a loss scale, they must not be lost."""
    x, weight, bias = torch.ones(ROWS, DIM), torch.zeros(WORDS, DIM), torch.zeros(WORDS)
    bias[2:] = -19.25
    inputs = [tensor.to(device).requires_grad_() for tensor in (x, weight, bias)]
    targets, exact = torch.zeros(ROWS, dtype=torch.long, device=device), in_float64(*inputs)
    with torch.autocast(device.type, torch.float16):
        sums = linear_sums(*inputs, targets, SETTINGS[name])
    (actual,) = torch.autograd.grad(2**14 * mixed(sums), inputs[1])
    (expected,) = torch.autograd.grad(2**14 * mixed(formula(*exact, targets, SETTINGS[name])), exact[1])
    torch.testing.assert_close(actual.cpu().double(), expected, rtol=TOLERANCES[torch.float16], atol=0)


def test_the_weights_gradient_is_summed_in_float32(device):
    """Every row adds the same. A running sum in bfloat16 would stop at 256 of them."""
    weight, rows = torch.zeros(2, DIM, device=device, requires_grad=True), 264
    x, targets = torch.ones(rows, DIM, device=device), torch.zeros(rows, dtype=torch.long, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        loss = linear_sums(x, weight, None, targets, Settings(chunk_rows=1)).loss
    loss.backward()
    assert weight.grad[:, 0].tolist() == [-rows / 2, rows / 2]


def test_ignored_rows_count_for_nothing_whatever_they_hold(device):
    x, weight, bias, targets = problem(device)
    x = x.detach().masked_fill(targets[:, None] < 0, torch.nan).requires_grad_()
    assert_follows_the_formula(linear_sums, (x, weight, bias), targets, SETTINGS["all"], 1e-5)


@each_setting
@pytest.mark.parametrize("rows", [0, ROWS])
def test_without_any_target(device, settings, rows):
    *inputs, targets = problem(device, rows=rows)
    total = mixed(linear_sums(*inputs, torch.full_like(targets, plugformer.IGNORED), settings))
    assert not any(tensor.any() for tensor in (total, *torch.autograd.grad(total, inputs)))


def test_right_answers_are_counted_and_a_tie_goes_to_the_first(device):
    x, weight, bias, targets = problem(device)
    settings = Settings(accuracy=True, chunk_rows=8)
    targets = torch.where(targets % 2 == 1, (x @ weight.T + bias).argmax(1), targets)
    expected = formula(*in_float64(x, weight, bias), targets, settings)[2]
    assert linear_sums(x, weight, bias, targets, settings).correct.item() == expected.item() > 0
    targets = torch.tensor([0, 1, plugformer.IGNORED] * 7, device=device)
    assert linear_sums(x, 0 * weight, None, targets, settings).correct.item() == 7


@pytest.mark.parametrize(
    ("name", "trained", "mode", "matmuls"),
    [("plain", True, nullcontext, 3), ("plain", False, nullcontext, 2), ("z", True, nullcontext, 4)]
    + [(name, True, mode, 1) for name in ("plain", "z") for mode in (torch.no_grad, torch.inference_mode)],
)
def test_only_the_gradients_that_are_needed_are_computed(device, name, trained, mode, matmuls):
    x, weight, bias, targets = problem(device)
    with mode(), LogitRows(WORDS) as seen:
        total = mixed(linear_sums(x, weight.requires_grad_(trained), bias, targets.abs() % WORDS, SETTINGS[name]))
        if total.requires_grad:
            total.backward()
    assert (seen.most, seen.matmuls) == (8, 3 * matmuls)


def test_targets_of_another_shape_are_refused():
    *inputs, targets = problem("cpu")
    with pytest.raises(plugformer.InputError, match=r"shape \[20\], where \[21\]"):
        plugformer.linear_cross_entropy(*inputs, targets[1:])


@pytest.mark.parametrize("rows", [1, 300, 16_384, 100_001])
@pytest.mark.parametrize("words", [256, 50_304, 262_144])
def test_a_gpus_chunks_are_few_and_stay_under_a_gigabyte(rows, words):
    for capped, bytes_per_logit in ((False, 6), (True, 8)):
        size = chunk_rows(rows, words, torch.device("cuda"), capped)
        assert size * words * bytes_per_logit < 0.95e9
        assert size >= rows or size * words * bytes_per_logit > 0.4e9


@pytest.mark.cuda
@each_setting
def test_a_gpu_is_never_waited_for(settings):
    *inputs, targets = problem("cuda")
    with waits_raising():
        with torch.autocast("cuda", torch.float16):
            total = mixed(linear_sums(*inputs, targets, settings))
        total.backward()
    assert_close(total.cpu().double(), mixed(formula(*in_float64(*inputs), targets, settings)), 2.0**-8)
