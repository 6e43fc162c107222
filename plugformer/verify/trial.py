"""A trial pass: running a model on seeded random inputs, without disturbing it or any random generator."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from plugformer.components.model.evaluation_mode import evaluating
from plugformer.components.model.network import Network
from plugformer.components.model.output import Output
from plugformer.components.precision import without_autocast
from plugformer.components.seeds import derive, stream
from plugformer.registry.contracts.optional import GivesExamples


@contextmanager
def seeded(device: torch.device, *labels: object) -> Iterator[None]:
    """Seed every generator that a pass on `device` can draw from, and put them all back afterwards.

    Passes under the same labels draw the same noise, so they can be compared.
    """
    with ExitStack() as stack:
        stack.enter_context(stream(*labels))
        if device.type == "cuda":
            stack.enter_context(torch.random.fork_rng([device]))
            with torch.cuda.device(device):
                torch.cuda.manual_seed(derive(*labels))
        yield


def trial_inputs(model: Network, rows: int = 2, length: int = 8) -> dict[str, Tensor]:
    """Random arguments for the model, the same at each call. `length` is cut to its limit on positions."""
    with stream("trial inputs"):
        if isinstance(model.embedding, GivesExamples):
            dtype = next(model.parameters()).dtype
            drawn = [model.embedding.example(rows).to(dtype) for _ in model.stacks]
        else:
            lengths = [min(length, stack.limit or length) for stack in model.stacks]
            drawn = [torch.randint(model.spec.vocab_size, (rows, each)) for each in lengths]
    # The last stack reads the inputs, and an encoder before it reads the source.
    return {name: t.to(model.device) for name, t in zip(("inputs", "source"), reversed(drawn), strict=False)}


def trial_pass(model: Network, inputs: dict[str, Tensor]) -> Output:
    """One forward pass in eval mode, with fixed noise, and without gradients or autocast."""
    with evaluating(model), seeded(model.device, "trial pass"), without_autocast(model.device):
        output: Output = model(**inputs)
    return output
