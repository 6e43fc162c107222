"""Trying a model on random inputs."""

import torch
from torch import Tensor

from plugformer.components.model.network import Network
from plugformer.registry.contracts.optional import GivesExamples


def trial_inputs(model: Network, rows: int = 2, length: int = 8) -> dict[str, Tensor]:
    """Arguments that it can take, from PyTorch's generator. They are shorter if its positions end sooner."""
    if isinstance(model.embedding, GivesExamples):
        drawn = [model.embedding.example(rows).to(next(model.parameters()).dtype) for _ in model.stacks]
    else:
        drawn = [torch.randint(model.spec.vocab_size, (rows, min(length, s.limit or length))) for s in model.stacks]
    return {name: t.to(model.device) for name, t in zip(("inputs", "source"), reversed(drawn), strict=False)}


def gradient_reaches(model: Network, inputs: dict[str, Tensor], changed: Tensor) -> bool:
    """Whether the outputs at other tokens have a gradient by the `changed` ones' vectors.

    It takes one pass, so it judges a model whose noise moves with its inputs. It misses a leak that has no gradient.
    """
    vectors: list[Tensor] = []

    def keep(module: object, given: object, out: Tensor) -> Tensor:
        vectors.append(out.detach().requires_grad_())
        return vectors[-1].clone()

    with torch.enable_grad(), model.embedding.register_forward_hook(keep):
        hidden = model(**inputs).hidden[~changed]
        (gradient,) = torch.autograd.grad(hidden, vectors[0], torch.randn_like(hidden))
    return bool(gradient[changed].abs().max() > 1e-4 * gradient.abs().max())
