import math

import pytest
import torch
from torch import nn

import plugformer
from plugformer.training.optimisation.muon import BatchedMuon, orthogonalise
from plugformer.training.optimisation.parameters import sort_parameters
from plugformer.training.optimisation.schedules import lr_factor
from support import small


def test_muon_follows_pytorchs():
    """PyTorch orthogonalises in bfloat16, which bounds the agreement."""
    starts = [torch.randn(shape) for shape in [(16, 16), (16, 48), (48, 16), (16, 48)]]
    ours, theirs = ([nn.Parameter(start.clone()) for start in starts] for _ in range(2))
    optimizers = BatchedMuon(ours, 0.02, 0.95, 0.1), torch.optim.Muon(theirs, 0.02, weight_decay=0.1, momentum=0.95)
    for _ in range(4):
        for one, other in zip(ours, theirs, strict=True):
            one.grad = torch.randn_like(one)
            other.grad = one.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    for one, other, start in zip(ours, theirs, starts, strict=True):
        assert (one - other).norm() < 0.03 * (other - start).norm()


def test_muon_takes_its_rate_from_a_tensor_that_the_host_never_reads():
    starts = [torch.randn(shape) for shape in [(16, 48), (48, 16), (3, 48, 16), (8, 8)]]
    gradients = [torch.randn_like(start) for start in starts]

    def stepped(lr, device="cpu"):
        matrices = [nn.Parameter(start.to(device, copy=True)) for start in starts]
        for matrix, gradient in zip(matrices, gradients, strict=True):
            matrix.grad = gradient.to(device, copy=True)
        BatchedMuon(matrices, lr, 0.95, 0.1).step()
        return matrices

    torch.testing.assert_close(stepped(torch.tensor(0.02)), stepped(0.02))
    stepped(torch.tensor(0.02, device="meta"), "meta")  # which has no value to read


def test_orthogonalisation_is_the_quintic_on_the_singular_values():
    matrix = torch.randn(1, 8, 20, dtype=torch.float64)
    left, values, right = torch.linalg.svd(matrix / matrix.norm(), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    torch.testing.assert_close(orthogonalise(matrix), left * values[:, None] @ right)


@pytest.mark.parametrize("name", ["adamw", "muon"])
@pytest.mark.parametrize("shape", [(32,), (1, 1, 32)])
def test_weight_decay_goes_by_shape_and_not_by_class_name(name, shape):
    class Oddity(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.ones(shape))

    model = small()
    model.decoder.layers[0].extra = Oddity()
    before = {key: parameter.detach().clone() for key, parameter in model.named_parameters()}
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    optimizers = plugformer.component("optimizer", name).create(sort_parameters(model), 0.1)
    for optimizer in optimizers:
        optimizer.step()
    assert model.decoder.layers[0].extra.gain.eq(1).all()
    for key, parameter in model.named_parameters():
        rate = 0.2 if name == "muon" and ".layers." in key else 0.1
        torch.testing.assert_close(parameter, before[key] * (1 - 0.1 * rate if parameter.ndim == 2 else 1))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("constant", {9: 1, 99: 1}),
        ("trapezoid", {9: 1, 40: 1, 70: 0.5, 99: 1 / 60}),
        ("cosine", {9: 1, 54: 0.1 + 0.45 * (1 + math.cos(math.pi * 45 / 91)), 100: 0.1}),
        ("inverse_sqrt", {9: 1, 39: 0.5}),
    ],
)
def test_schedules(name, expected):
    schedule = plugformer.component("schedule", name)
    for step, factor in {0: 0.1, 4: 0.5, **expected}.items():
        assert lr_factor(schedule, step, steps=100, warmup=9) == pytest.approx(factor)
