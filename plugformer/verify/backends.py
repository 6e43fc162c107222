"""One call of a kernel beside the plain formula: a backend beside `reference`, or a scan beside `recurrent`.

Both sides are run here, forwards and backwards. The caller chooses the inputs, and judges the pairs of results.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from plugformer.components.backends.reference import Reference
from plugformer.components.model.key_blocks import BlocksInSight, checked_choice
from plugformer.components.scans import Recurrent
from plugformer.components.seeds import stream
from plugformer.registry.contracts.backend import Kernel, Request
from plugformer.registry.contracts.key_blocks import Chosen
from plugformer.registry.contracts.scan import Recurrence, Scan
from plugformer.registry.contracts.sight import Sight

OUTPUT, LOG_SUM_EXP = "the output", "the log-sum-exp"
CHOSEN_BLOCK = 24


class Pair(NamedTuple):
    """One quantity on both sides."""

    name: str
    """As a message would say it, such as "the gradient of the keys"."""
    actual: Tensor
    expected: Tensor


@dataclass(frozen=True)
class SideBySide:
    """What a kernel and the formula computed, and from what."""

    results: list[Pair]
    inputs: list[Pair]
    weights: Tensor | None = None
    """With dropout, the formula's attention weights before any was dropped."""

    def dropped(self, above: float) -> Tensor:
        """With dropout: for each attention weight that the formula puts `above` this, whether the kernel dropped it."""
        assert self.weights is not None
        return (self.results[0].actual == 0)[self.weights > above]

    def random_upstream(self, generator: torch.Generator | None = None) -> list[Tensor]:
        """A random gradient for each result, in the kernel's precision so that both sides get the same values."""
        return [torch.randn(pair.expected.shape, generator=generator).to(pair.actual) for pair in self.results]

    def gradients(self, upstream: Sequence[Tensor] | None = None) -> list[Pair]:
        """Run the backward pass on both sides. By default it starts from fixed random gradients."""
        if upstream is None:
            upstream = self.random_upstream(torch.Generator().manual_seed(0))
        _, actual_results, expected_results = zip(*self.results, strict=True)
        names, actual_inputs, expected_inputs = zip(*self.inputs, strict=True)
        actual = _backward(actual_results, actual_inputs, upstream)
        expected = _backward(expected_results, expected_inputs, upstream)
        return [Pair(f"the gradient of {name}", *sides) for name, *sides in zip(names, actual, expected, strict=True)]


def _backward(results: Sequence[Tensor], inputs: Sequence[Tensor], upstream: Sequence[Tensor]) -> Sequence[Tensor]:
    upstream = [gradient.to(result.dtype) for gradient, result in zip(upstream, results, strict=True)]
    return torch.autograd.grad(results, inputs, upstream, materialize_grads=True)


@dataclass(frozen=True)
class AttentionCall:
    """A request with its tensors. If the request is for gradients, they must all require them."""

    request: Request
    query: Tensor
    key: Tensor
    value: Tensor
    others: Mapping[str, Tensor] = field(default_factory=dict)
    """What its `score_mod` reads, by a name for messages."""

    def inputs(self) -> dict[str, Tensor]:
        bias = {f"the bias's weight {index}": weight for index, weight in enumerate(self.request.bias_parameters)}
        return {"the queries": self.query, "the keys": self.key, "the values": self.value, **self.others, **bias}

    def in_float32(self) -> "AttentionCall":
        tensors = (t.detach().float().requires_grad_(t.requires_grad) for t in (self.query, self.key, self.value))
        query, key, value = tensors
        return replace(self, query=query, key=key, value=value)


def random_choice(sight: Sight, query: Tensor, key: Tensor) -> Chosen:
    """For each key head, a query's own block and three of any, which may be later ones, repeats or none."""
    blocks = BlocksInSight(sight, len(query), CHOSEN_BLOCK, "the check")
    with stream("choice"):
        others = torch.randint(-1, blocks.count, (*key.shape[:2], query.shape[2], 3), device="cpu").to(query.device)
    chosen = torch.cat([blocks.own.expand(*others.shape[:3], 1), others], -1)
    return checked_choice(blocks, chosen, query, key, "the check")


def compare_attention(
    kernel: Kernel, call: AttentionCall, exact: AttentionCall | None = None, ranges: Sequence[slice] | None = None
) -> SideBySide:
    """Run `kernel`, which a backend planned for `call.request`, and `reference`.

    `exact` is the same call in a higher precision, for `reference` to run instead. With `ranges`, `reference` runs on
    those queries alone, which keeps its memory linear, and each range has its own results.

    With dropout, the values must be the identity matrix. The output then shows which weights the kernel dropped, and
    the formula drops the same ones.
    """
    exact = exact or call
    formula = replace(exact.request, dropout=0.0, scratch={})
    inputs = [Pair(name, tensor, exact.inputs()[name]) for name, tensor in call.inputs().items()]
    with torch.set_grad_enabled(call.request.gradients):
        actual = _by_name(kernel(call.query, call.key, call.value))
        if call.request.dropout:
            weights = Reference().plan(formula)(exact.query, exact.key, exact.value.detach())
            kept = weights * (actual[OUTPUT] != 0) / (1 - call.request.dropout)
            value = exact.value.repeat_interleave(formula.heads.query // formula.heads.key_value, 1)
            return SideBySide([Pair(OUTPUT, actual[OUTPUT], kept @ value)], inputs, weights.detach())
        results = []
        for queries in ranges or [slice(None)]:
            request = formula.part(queries, slice(0, exact.key.shape[2])) if ranges else formula
            expected = _by_name(Reference().plan(request)(exact.query[:, :, queries], exact.key, exact.value))
            results += [Pair(name, actual[name][:, :, queries], expected[name]) for name in expected]
    return SideBySide(results, inputs)


def _by_name(result: Tensor | tuple[Tensor, Tensor]) -> dict[str, Tensor]:
    if isinstance(result, Tensor):
        return {OUTPUT: result}
    output, lse = result
    # A query that sees no key has minus infinity, which cannot be subtracted.
    return {OUTPUT: output, LOG_SUM_EXP: lse.masked_fill(lse.isneginf(), -1.0)}


def compare_scan(
    scan: Scan, recurrence: Recurrence, exact: Recurrence | None = None, gradients: bool = True
) -> SideBySide:
    """Run `scan`, and the recurrence token by token. `exact` is the same in a higher precision, for the latter.

    Ask whether the scan declines in the same mode: many have no backward pass for some of what they serve.
    """
    given, precise = as_leaves(recurrence, gradients), as_leaves(exact or recurrence, gradients)
    with torch.set_grad_enabled(gradients):
        actual, expected = scan(given), Recurrent()(precise)
    results = [Pair(*each) for each in zip((OUTPUT, "the last state"), actual, expected, strict=True)]
    return SideBySide(results, [Pair(name, t, precise.tensors()[name]) for name, t in given.tensors().items()])


def as_leaves(recurrence: Recurrence, gradients: bool) -> Recurrence:
    return recurrence.map(lambda _, tensor: tensor.detach().requires_grad_(gradients))
