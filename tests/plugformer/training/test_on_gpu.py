"""What a run does for a GPU's sake: no waiting, TF32, determinism and many lengths."""

import random
from dataclasses import replace
from functools import partial

import pytest
import torch

import plugformer
from plugformer.components.modes import moved
from plugformer.training.devices.hardware import Hardware
from plugformer.training.loop import train
from plugformer.training.trainer import Trainer
from simulated_card import KERNELS
from support import assert_close, small, tokens
from support.runs import assert_same_weights, job, result, reviews, table
from support.waits import waits_raising

COPY = ("task=copy", "train.batch_size=2", "train.steps=3")
CUDA = torch.device("cuda")


@pytest.fixture
def classify(tmp_path):
    return "task=classify", "data=tsv", f"data.path={table(tmp_path / 'a.tsv', [('text', 'label'), *reviews()])}"


TASKS = [("task=copy",), ("task=reverse", "model=t5"), ("task=reverse", "positional=learned", "train.accumulate=2"), ()]


@pytest.mark.cuda
@pytest.mark.ci
@pytest.mark.parametrize("overrides", TASKS, ids=" ".join)
def test_a_whole_step_never_waits(overrides, classify):
    trainer = Trainer(job(*(overrides or classify), "device=cuda"))
    trainer.step(0)
    with waits_raising():
        loss = trainer.step(1)
    assert loss.isfinite()


@pytest.mark.cuda
@pytest.mark.ci
def test_nor_does_a_users_own_pass():
    model, x = small("model=gpt2").cuda(), tokens(2, 9).cuda()
    with waits_raising():
        assert model(x, torch.ones_like(x), positions=x).logits.shape == (2, 9, 50)


@pytest.mark.cuda
@pytest.mark.ci
def test_the_hosts_copy_still_gives_a_clear_error_and_drops_a_mask_that_hides_nothing():
    model, x = small("depth=1").cuda(), tokens(2, 9)
    with pytest.raises(plugformer.InputError, match="token id 50 is out of range"):
        model(moved(x.clamp(min=50), CUDA))
    masks = [moved(x >= 0, CUDA), moved(x > 9, CUDA), moved(x >= 0, CUDA).logical_not_()]
    kernels = [model(moved(x, CUDA), mask).kernels["decoder.layers.0.attention"] for mask in masks]
    assert ["mask" in kernel for kernel in kernels] == [False, True, True]


def test_tf32_is_refused_where_it_would_do_nothing():
    with pytest.raises(plugformer.ConfigError, match="precision=tf32 would do nothing"):
        job(*COPY, "precision=tf32")


def test_the_switches_hold_for_a_run_and_no_longer(tmp_path):
    def switches():
        return torch.get_float32_matmul_precision(), torch.are_deterministic_algorithms_enabled()

    its_job, seen = job(*COPY, "deterministic=true"), set()
    its_job = replace(its_job, hardware=replace(its_job.hardware, tf32=True))
    train(its_job, tmp_path, lambda step, loss: seen.add(switches()))
    assert (seen, switches()) == ({("high", True)}, ("highest", False))
    assert (result(tmp_path)["precision"], result(tmp_path)["run"]["deterministic"]) == ("tf32", True)


@pytest.mark.parametrize("before", ["none", "ieee", "tf32"])
def test_tf32_goes_with_pytorchs_newer_switch(before, request):
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = before
    with Hardware(torch.device("cpu"), torch.float32, tf32=True).in_force():
        assert matmul.fp32_precision == "tf32"
    assert matmul.fp32_precision == before


def test_an_operator_that_cannot_repeat_is_named():
    hardware = Hardware(torch.device("cpu"), torch.float32, deterministic=True)
    with pytest.raises(plugformer.ConfigError, match="no repeatable put_"), hardware.in_force():
        torch.zeros(2).put_(torch.tensor([0, 0]), torch.ones(2))


@pytest.mark.cuda
@pytest.mark.parametrize("overrides", [(), ("positional=t5", "pattern=local", "attention.dropout=0.1", "dropout=0.1")])
def test_on_cuda_a_deterministic_run_repeats_bit_for_bit(overrides, tmp_path, cli):
    for folder in "ab":
        cli("train", *COPY, "dim=64", "train.length=1024", "deterministic=true", *overrides, f"out={folder}")
    assert_same_weights(tmp_path / "a", tmp_path / "b")


@pytest.mark.parametrize(
    "overrides",
    [("positional=t5",), pytest.param(("modifiers.soft_cap=true",), marks=pytest.mark.thorough)],
    ids=" ".join,
)
@pytest.mark.slow
def test_a_compiled_run_takes_thirty_lengths_in_a_few_graphs(overrides, ideas, device, monkeypatch, thorough):
    from torch._dynamo.testing import CompileCounterWithBackend

    torch.compiler.reset()
    real_gpu = device.type == "cuda" and not KERNELS
    counter = CompileCounterWithBackend("inductor" if thorough or real_gpu else "eager")

    def compile_counting(function, plain=torch.compile, **named):
        """Only the model's graphs count, and not those of the check before a run."""
        if "options" in named:  # no other function is given any
            named = {name: value for name, value in named.items() if name != "options"} | {"backend": counter}
        return plain(function, **named)

    monkeypatch.setattr(torch, "compile", compile_counting)
    jobs = [job(*COPY, *overrides, f"compile={on}") for on in ("true", "false")]
    trainers = [Trainer(replace(each, hardware=Hardware(device, torch.float32))) for each in jobs]
    for length in random.Random(0).sample(range(4, 250, 2), 30):
        batch = jobs[0].task.at_length(length).batch(0, 0, 2)
        assert_close(*(trainer.backward(batch, 0) for trainer in trainers))
    assert_close(*(torch.cat([weight.grad.flatten() for weight in each.trainable]) for each in trainers), 1e-4)
    assert 1 <= counter.frame_count <= 3
