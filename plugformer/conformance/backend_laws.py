"""Laws that belong to backends."""

from dataclasses import replace

import torch
from torch import Tensor

from plugformer.components.backends.reference import Reference
from plugformer.conformance.check import law
from plugformer.conformance.comparison import Violation
from plugformer.conformance.subject import LONG, Subject
from plugformer.registry.contracts.attention import Heads
from plugformer.registry.contracts.backend import Backend, Request, refusal
from plugformer.registry.contracts.score_mod import ScoreMod
from plugformer.registry.contracts.sight import Span
from plugformer.registry.errors import BackendError

RATE, SIDE = 0.25, 64


@law(
    "serving",
    "A backend serves some request, on this device and in this precision.",
    "declines() gives a reason for everything. If it needs a GPU or half precision, check it with device=cuda or "
    "precision=bfloat16.",
    shrinks=False,
)
def serving(subject: Subject, length: int) -> None:
    refusals = []
    for architecture in ("decoder_only", "encoder_only"):
        model = subject.create(f"architecture={architecture}")
        for size in (1, length, LONG):
            try:
                model(subject.inputs(1, size)["inputs"])
            except BackendError as declined:
                refusals.append(declined)
            else:
                return
    raise Violation(f"it declines them all: {refusals[0]}")


@law(
    "dropout",
    "Dropout zeroes that share of the weights and scales up the rest, and the backward pass drops the same ones.",
    "request.dropout is ignored, the rest are not divided by 1 - dropout, or the backward pass draws again.",
    shrinks=False,
)
def dropout(subject: Subject, length: int) -> None:
    """With the identity for values, the result is the weights themselves."""
    subject.trying = f"{SIDE} random queries and keys, with dropout={RATE}"
    request = _request(subject, SIDE, Heads(4, 4, SIDE, SIDE, 0), 0.02)
    backend, dropping = subject.model.stacks[0].wirings[0].backend, replace(request, dropout=RATE)
    if (reason := refusal(backend, dropping)) is not None:
        raise BackendError(f"it declines dropout: {reason}")
    query, key, upstream = torch.randn(3, 2, 4, SIDE, SIDE).to(subject.device, subject.dtype)
    value = torch.eye(SIDE).to(query).repeat(2, 4, 1, 1).requires_grad_()
    weights = Reference().plan(request)(query, key, value)
    with torch.enable_grad():
        dropped = backend.plan(dropping)(query, key, value)
        (gradient,) = torch.autograd.grad(dropped, value, upstream)
    share = float((dropped == 0)[weights > 0].float().mean())
    if abs(share - RATE) > 0.05:
        raise Violation(f"it drops {share:.0%} of the weights")
    subject.same(dropped, weights * (dropped != 0) / (1 - RATE), "the weights that are kept differ")
    subject.same(gradient, dropped.mT @ upstream, "the gradient of the values differs")


@law(
    "extras",
    "A backend that opts in to `score_mod` or `return_lse` equals `reference` with them, in results and gradients.",
    "The rule is applied after the bias or the mask, its data gets no gradient, or the log-sum-exp is in base 2 or "
    "has no gradient.",
    shrinks=False,
    applies=lambda subject: bool(subject.model.stacks[0].wirings[0].backend.opts_in),
)
def extras(subject: Subject, length: int) -> None:
    wiring, size = subject.model.stacks[0].wirings[0], max(length, LONG)
    shapes = [(2, 4, size, 8), (2, 2, size, 8), (2, 2, size, 8), (2, 4, size), (2, 1, size)]
    inputs = [torch.randn(shape).to(subject.device, subject.dtype).requires_grad_() for shape in shapes]
    rule = ScoreMod(lambda score, query, key: query["a"] * score.tanh() + key["b"], {"a": inputs[3]}, {"b": inputs[4]})
    request = _request(subject, size, Heads(4, 2, 8, 8, 0), 0.5)
    for name, change in (("score_mod", {"score_mod": rule}), ("return_lse", {"return_lse": True})):
        subject.trying = f"{size} random queries and keys, with {name}"
        if (reason := refusal(wiring.backend, asked := replace(request, **change))) is not None:
            subject.skips += [f"it declines {name}: {reason}"] * (name in wiring.backend.opts_in)
        else:
            sides = [_with_gradients(backend, asked, inputs) for backend in (wiring.backend, Reference())]
            for actual, expected in zip(*sides, strict=True):
                subject.same(actual, expected, "a result or a gradient differs")


def _with_gradients(backend: Backend, request: Request, inputs: list[Tensor]) -> list[Tensor]:
    with torch.enable_grad():
        result = backend.plan(request)(*inputs[:3])
        results = list(result) if request.return_lse else [result]
        total = torch.stack([each.float().sin().sum() for each in results]).sum()
        return [*results, *torch.autograd.grad(total, inputs, materialize_grads=True)]


def _request(subject: Subject, size: int, heads: Heads, scale: float) -> Request:
    order = torch.arange(size, device=subject.device)[None]
    sight = subject.model.stacks[0].wirings[0].sight(Span(order, order), Span(order, order), 0, True)
    return Request(
        sight=sight, batch=2, heads=heads, scale=scale, device=subject.device, dtype=subject.dtype, gradients=True
    )
