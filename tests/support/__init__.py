"""Small models and comparisons for the tests."""

from pathlib import Path

import torch

import plugformer

IDEAS = Path(__file__).parents[2] / "examples/plugformer-ideas/src/plugformer_ideas/__init__.py"
SMALL = ("dim=32", "depth=2", "heads=4", "vocab_size=50", "max_length=64")


def small(*overrides):
    """A model in eval mode with large random weights: near-zero ones make attention uniform and hide faults."""
    model = plugformer.build(*SMALL, *overrides).eval()
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.3 * torch.randn(parameter.shape, generator=generator))
    return model


def tokens(*shape, seed=0):
    return torch.randint(50, shape, generator=torch.Generator().manual_seed(seed))


def assert_close(actual, expected, tolerance=1e-5):
    """Equal to within `tolerance` of the largest expected value."""
    expected = torch.as_tensor(expected, dtype=actual.dtype, device=actual.device)
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * float(expected.detach().abs().max()))


def gradients_of(total, model):
    """All the model's gradients as one vector."""
    return torch.cat(
        [g.flatten() for g in torch.autograd.grad(total, list(model.parameters()), materialize_grads=True)]
    )
