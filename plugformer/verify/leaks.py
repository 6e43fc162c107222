"""Finding leaks: outputs that depend on tokens which they should not see, such as later ones or another row's."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from plugformer.components.architectures import Model
from plugformer.components.model.output import Output
from plugformer.components.model.wiring import Wiring
from plugformer.verify import tolerances
from plugformer.verify.looking_ahead import looking_ahead
from plugformer.verify.runs import furthest_seen, layer_ignoring_runs
from plugformer.verify.trial import seeded

HALVINGS, LARGEST_LOGIT = 8, 1e4


@dataclass(frozen=True)
class LeakProbe:
    """A model on fixed inputs. Some tokens are changed, and the outputs at the others should then stay as they are.

    `changed` is a boolean [batch, length] throughout. The shapes stay the same, and so does any noise.
    """

    model: Model
    inputs: dict[str, Any]
    other_tokens: Tensor
    """What each token is changed to."""
    repeatable: Callable[[], AbstractContextManager[object]]
    """Entered around each pass, to give it the same noise."""

    def run(self, changed: Tensor | None = None) -> Output:
        tokens = self.inputs["inputs"]
        if changed is not None:
            tokens = torch.where(changed, self.other_tokens, tokens)
        with self.repeatable():
            output: Output = self.model(**self.inputs | {"inputs": tokens})
        return output

    def gradient_reaches(self, changed: Tensor) -> bool:
        """Whether the other tokens' outputs have a gradient with respect to the embeddings of the `changed` tokens.

        This finds a leak in one pass, so it works even if the model's noise depends on its inputs, as RReLU's does.
        It misses a leak that has no gradient.
        """
        embedded: list[Tensor] = []

        def make_leaf(module: nn.Module, inputs: object, output: Tensor) -> Tensor:
            embedded.append(output.detach().requires_grad_())
            return embedded[-1].clone()

        with self.repeatable(), torch.enable_grad(), self.model.embedding.register_forward_hook(make_leaf):
            hidden = self.model(**self.inputs).hidden[~changed]
            (gradient,) = torch.autograd.grad(hidden, embedded[0], torch.randn_like(hidden))
        return bool(gradient[changed].abs().max() > tolerances.LEAK_GRADIENT * gradient.abs().max())


@dataclass(frozen=True)
class Leak:
    first_changed: int | None
    """The position from which the tokens were changed. None if it was a whole row, which moved another row."""
    training: bool
    movement: float
    """The largest change in a logit that should have stayed."""
    may_be_rounding: bool


@torch.no_grad()
def find_leak(
    model: Model,
    tokens: Tensor,
    other_tokens: Tensor,
    dtype: torch.dtype,
    training: bool,
    bidirectional: Tensor | None = None,
) -> Leak | None:
    """Probe a causal language model for leaks from other rows and from later tokens, beyond any `bidirectional` run.

    `dtype` is what autocast runs it in. This changes the model's mode and may scale its weights, so use a spare one.
    """
    _set_mode(model, training)
    probe = LeakProbe(
        model,
        _inputs(model, tokens, bidirectional),
        other_tokens,
        partial(_seeded_autocast, model.device, dtype, seed=0),
    )
    reseeded = replace(probe, repeatable=partial(_seeded_autocast, model.device, dtype, seed=1))
    original = _logits_in_range(probe)

    def movements(output: Output) -> Tensor:
        """The largest at each token. With a large vocabulary, each copy of the logits is worth saving."""
        return (output.logits - original).abs_().amax(-1)

    rounding = tolerances.leak(dtype) * original.abs().max()
    allowed = rounding + tolerances.ROUNDING_FACTOR * movements(probe.run()).max()
    excused = training and bool(looking_ahead(model))
    for first_changed, changed in _changes(tokens, bidirectional):
        if excused and first_changed is not None:
            continue
        movement = movements(probe.run(changed))[~changed].max()
        if movement > allowed:
            # A part such as RReLU draws noise only for some inputs, so other tokens give every token other noise.
            exceeds_noise = movement > 2 * movements(reseeded.run()).max()
            if exceeds_noise or probe.gradient_reaches(changed):
                return Leak(first_changed, training, float(movement), bool(movement < 10 * rounding))
    return None


def find_ignored_runs(model: Model, tokens: Tensor, dtype: torch.dtype, bidirectional: Tensor) -> Wiring | None:
    """A layer that stays causal within the runs, if there is one. This too changes the model's mode."""
    repeatable = partial(_seeded_autocast, model.device, dtype, seed=0)
    return layer_ignoring_runs(model.eval(), _inputs(model, tokens, bidirectional), repeatable)


@torch.no_grad()
def perturb_weights(model: Model, strength: float = 1.0) -> None:
    """Add noise to the weights. A gate that starts at zero would otherwise hide a leak until training opened it."""
    for parameter in model.parameters():
        std = parameter.shape[-1] ** -0.5 if parameter.ndim > 1 else 0.3
        parameter.add_(torch.randn_like(parameter), alpha=strength * std)


def _inputs(model: Model, tokens: Tensor, bidirectional: Tensor | None) -> dict[str, Any]:
    given = {"inputs": tokens, "source": tokens if model.reads_source else None, "bidirectional": bidirectional}
    return {name: tensor for name, tensor in given.items() if tensor is not None}


def _changes(tokens: Tensor, bidirectional: Tensor | None) -> Iterator[tuple[int | None, Tensor]]:
    """Which tokens to change: all that may see some position, with that position, and then one whole row."""
    rows, length = tokens.shape
    row, column = torch.meshgrid(torch.arange(rows), torch.arange(length), indexing="ij")
    furthest = column if bidirectional is None else furthest_seen(bidirectional.cpu())
    for cut in sorted({1, length // 3, length // 2 + 1, length - 1}):
        if cut < length and not (changed := furthest >= cut).all():
            yield cut, changed.to(tokens.device)
    for changed_row in (0, rows - 1):
        yield None, (row == changed_row).to(tokens.device)


def _logits_in_range(probe: LeakProbe) -> Tensor:
    """Halve the weights while the logits are huge. Without a real norm they overflow, and NaN would hide any leak."""
    logits = probe.run().logits.float()
    for _ in range(HALVINGS):
        if logits.abs().max() < LARGEST_LOGIT:
            break
        for parameter in probe.model.parameters():
            parameter.mul_(0.5)
        logits = probe.run().logits.float()
    return logits


def _set_mode(model: Model, training: bool) -> None:
    """Dropout stays off in training mode."""
    for module in model.train(training).modules():
        if isinstance(module, nn.Dropout):
            module.eval()


@contextmanager
def _seeded_autocast(device: torch.device, dtype: torch.dtype, seed: int) -> Iterator[None]:
    half = dtype != torch.float32
    with seeded(device, "leaks", seed), torch.autocast(device.type, dtype if half else None, enabled=half):
        yield
