"""Running a scan kernel forwards and backwards, so that two can be compared."""

from dataclasses import replace

import torch
from torch import Tensor

from plugformer.registry.contracts.scan import Recurrence, Scan


def opening(recurrence: Recurrence, length: int) -> Recurrence:
    """Its first row's first tokens."""
    tensors = {name: tensor[:1] for name, tensor in vars(recurrence).items() if tensor is not None}
    return replace(recurrence, **{name: t if name == "state" else t[:, :, :length] for name, t in tensors.items()})


@torch.enable_grad()
def outputs_and_gradients(scan: Scan, recurrence: Recurrence) -> dict[str, Tensor]:
    """By a description of each. The gradients are those of a fixed random sum of the outputs and the last state."""
    inputs = {name: tensor.detach().requires_grad_() for name, tensor in vars(recurrence).items() if tensor is not None}
    results, generator = scan(replace(recurrence, **inputs)), torch.Generator().manual_seed(0)
    upstream = [torch.randn(result.shape, generator=generator).to(result) for result in results]
    gradients = torch.autograd.grad(results, list(inputs.values()), upstream, materialize_grads=True)
    found = {f"the gradient of {name}": gradient for name, gradient in zip(inputs, gradients, strict=True)}
    return {"the output": results[0].detach(), "the last state": results[1].detach(), **found}
