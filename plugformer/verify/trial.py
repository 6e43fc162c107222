"""Trying a model on random inputs."""

import torch
from torch import Tensor

from plugformer.components.model.network import Network
from plugformer.registry.contracts.optional import GivesExamples


def trial_inputs(model: Network, rows: int = 2, length: int = 8) -> dict[str, Tensor]:
    """Random arguments for the model, from PyTorch's generator. `length` is cut to its limit on positions."""
    if isinstance(model.embedding, GivesExamples):
        drawn = [model.embedding.example(rows).to(next(model.parameters()).dtype) for _ in model.stacks]
    else:
        drawn = [torch.randint(model.spec.vocab_size, (rows, min(length, s.limit or length))) for s in model.stacks]
    return {name: t.to(model.device) for name, t in zip(("inputs", "source"), reversed(drawn), strict=False)}


def gradient_reaches(model: Network, inputs: dict[str, Tensor], changed: Tensor) -> bool:
    """Whether the other tokens' outputs have a gradient with respect to the embeddings of the `changed` tokens.

    This finds a leak in one pass, so it works even if the model's noise depends on its inputs. It misses a leak that
    has no gradient.
    """
    vectors: list[Tensor] = []

    def keep(module: object, given: object, out: Tensor) -> Tensor:
        vectors.append(out.detach().requires_grad_())
        return vectors[-1].clone()

    with torch.enable_grad(), model.embedding.register_forward_hook(keep):
        hidden = model(**inputs).hidden[~changed]
        (gradient,) = torch.autograd.grad(hidden, vectors[0], torch.randn_like(hidden))
    return bool(gradient[changed].abs().max() > 1e-4 * gradient.abs().max())
