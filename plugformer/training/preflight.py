"""Comparing a run's attention kernels with `reference` on its first batch, before a GPU spends hours on them."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from plugformer.analysis.scan_trial import opening, outputs_and_gradients
from plugformer.components.architectures import Model
from plugformer.components.backends.auto import Auto
from plugformer.components.backends.reference import Reference
from plugformer.components.model.evaluation_mode import evaluating
from plugformer.components.model.wiring import Wiring
from plugformer.components.scans import Recurrent
from plugformer.registry.contracts.backend import Backend, Kernel, Request, refusal
from plugformer.registry.contracts.scan import Recurrence, Scan
from plugformer.registry.contracts.training import Batch, Task
from plugformer.registry.errors import BackendError
from plugformer.training.hardware import Hardware

QUERIES = 32
"""The kernel runs on the whole batch, and `reference` on this many queries at each end, which keeps memory linear."""
TOLERANCES = {"float32": 1e-3, "tf32": 1e-2, "float16": 1e-2, "bfloat16": 5e-2}
"""Of a result's norm: several times each precision's rounding, and far less than a wrong mask makes."""
SCANNED_TOKENS = 150
"""Of a linear recurrence's first row: two chunks and a part of a third."""
ORDINARY_SCORE = 10
"""Rounding grows with the scores, so beyond this size the tolerance does too."""


def compare_with_reference(model: Model, task: Task, batch: Batch, hardware: Hardware) -> None:
    """Raises BackendError if they differ. The pass is in eval mode, and leaves no trace in the model."""
    for stack in model.stacks:
        stack.rewire()
    originals = [list(stack.visits) for stack in model.stacks]
    try:
        for stack in model.stacks:
            stack.visits[:] = [_compared(wiring, hardware) for wiring in stack.visits]
        with evaluating(model), hardware.autocast():
            task.loss(model, hardware.move(batch))
    finally:
        for stack, visits in zip(model.stacks, originals, strict=True):
            stack.visits[:] = visits


def _compared(wiring: Wiring, hardware: Hardware) -> Wiring:
    scans = {
        name: scan if name == "recurrent" else ComparedScan(scan, f"kernel={name}", wiring.path, hardware.precision)
        for name, scan in wiring.scans.items()
    }
    return replace(wiring, backend=Compared(wiring, hardware), scans=scans)


class ComparedScan(Scan):
    """Another scan, checked against the formula on the first tokens that it is given."""

    def __init__(self, scan: Scan, name: str, path: str, precision: str) -> None:
        self.scan, self.name, self.path, self.precision = scan, name, path, precision

    def declines(self, recurrence: Recurrence) -> str | None:
        return self.scan.declines(recurrence)

    def preference(self, recurrence: Recurrence) -> float:
        return self.scan.preference(recurrence)

    def __call__(self, recurrence: Recurrence) -> tuple[Tensor, Tensor]:
        tolerance, sample = TOLERANCES[self.precision], opening(recurrence, SCANNED_TOKENS)
        expected = outputs_and_gradients(Recurrent(), sample)
        # Some are exactly zero, as the gradient of the first state is where a document starts.
        floor = 1e-6 * torch.stack([tensor.float().norm() for tensor in expected.values()]).max()
        for what, actual in outputs_and_gradients(self.scan, sample).items():
            gap = _gap(actual.flatten(), expected[what].flatten(), floor)
            if floor.isfinite() and not gap <= tolerance:
                raise BackendError(
                    f"Nothing was trained, since {self.name} differs from kernel=recurrent on this run's first batch. "
                    f"In {self.path}, in {self.precision}, {what} is off by {float(gap):.1%}, where {tolerance:.1%} "
                    "is allowed. Set attention.kernel to another scan, or use another precision."
                )
        return self.scan(recurrence)


class Compared(Backend):
    """Another backend, each of whose plans is checked when it is first used."""

    opts_in = frozenset({"score_mod", "return_lse"})

    def __init__(self, wiring: Wiring, hardware: Hardware) -> None:
        self.backend, self.path, self.precision = wiring.backend, wiring.path, hardware.precision
        self.scan_kernel = wiring.backend.scan_kernel
        self.drops = bool(getattr(wiring.attention, "dropout", 0))

    def declines(self, request: Request) -> str | None:
        return refusal(self.backend, request)

    def kernel_name(self, request: Request) -> str:
        return self.backend.kernel_name(request)

    def plan(self, request: Request) -> Kernel:
        kernel, unchecked = self.backend.plan(request), [request]

        def attend(*tensors: Tensor) -> Any:
            result = kernel(*tensors)
            if unchecked:
                self._check_values(unchecked.pop(), tensors, result)
                self._check_training(replace(request, gradients=True, scratch={}), tensors)
            return result

        return attend

    def _check_values(self, request: Request, tensors: tuple[Tensor, ...], result: Any) -> None:
        """The batch's own queries, keys and values, through the kernel that validation will use."""
        query, key, value = (tensor.float().norm(dim=-1) for tensor in tensors)
        slack = (request.scale * query.max() * key.max() / ORDINARY_SCORE).clamp(min=1)
        for queries, expected in _by_reference(request, tensors):
            if expected.isfinite().all():  # else the fault is the model's, and the run will report it
                actual = _output(result)[:, :, queries]
                self._judge(self.backend, request, "the output", _gap(actual, expected, value.mean()) / slack)

    @torch.enable_grad()
    def _check_training(self, request: Request, like: tuple[Tensor, ...]) -> None:
        """With gradients, and on random tensors of the same layout. Those of a new model attend almost evenly,
        which would hide most faults, and those of a trained one may be too large to tell a fault from rounding."""
        if refusal(backend := self._in_training(request), request) is not None:
            return
        generator = torch.Generator(like[0].device).manual_seed(0)
        spreads = (1 / (abs(request.scale or 1) * like[0].shape[-1] ** 0.5), 1.0, 1.0)
        tensors = tuple(
            torch.empty_like(tensor).normal_(0, spread, generator=generator).requires_grad_()
            for tensor, spread in zip(like, spreads, strict=True)
        )
        inputs = dict(zip(("the queries", "the keys", "the values"), tensors, strict=True))
        inputs |= {f"the bias's weight {index}": weight for index, weight in enumerate(request.bias_parameters)}
        whole = _output(backend.plan(request)(*tensors))
        totals: list[Any] = [0, 0]
        for queries, wanted in _by_reference(request, tensors):
            actual = whole[:, :, queries].float()
            self._judge(backend, request, "the output", _gap(actual, wanted, wanted.norm(dim=-1).mean()))
            upstream = torch.empty_like(wanted).normal_(generator=generator)
            totals = [total + (side * upstream).sum() for total, side in zip(totals, (actual, wanted), strict=True)]
        sides = [torch.autograd.grad(total, list(inputs.values()), materialize_grads=True) for total in totals]
        for name, found, wanted in zip(inputs, *sides, strict=True):
            gap = _gap(found.flatten(), wanted.flatten(), 0.1 * upstream.norm())
            self._judge(backend, request, f"the gradient of {name}", gap)

    def _in_training(self, request: Request) -> Backend:
        """Dropout cannot be compared, but `auto` may choose another backend for its sake."""
        if self.drops and isinstance(self.backend, Auto):
            return self.backend.backends[self.backend.choose(replace(request, dropout=0.5))]
        return self.backend

    def _judge(self, backend: Backend, request: Request, what: str, gap: Tensor) -> None:
        tolerance, sight = TOLERANCES[self.precision], request.sight
        if not gap <= tolerance:
            raise BackendError(
                f"Nothing was trained, since `{backend.kernel_name(request)}` differs from backend=reference on this "
                f"run's first batch. In {self.path}, with {sight.queries.length} queries and {sight.keys.length} keys "
                f"in {self.precision}, {what} is off by {float(gap):.1%}, where {tolerance:.1%} is allowed. Use "
                "another backend or precision. `plugformer check device=cuda` prints a report to paste into a bug."
            )


def _by_reference(request: Request, tensors: tuple[Tensor, ...]) -> Iterator[tuple[slice, Tensor]]:
    """Its output in float32 for the first queries and for the last."""
    query, key, value = (tensor.float() for tensor in tensors)
    length, keys = query.shape[2], slice(0, key.shape[2])
    for first in sorted({0, max(0, length - QUERIES)}):
        queries = slice(first, min(first + QUERIES, length))
        yield queries, _output(Reference().plan(request.part(queries, keys))(query[:, :, queries], key, value))


def _output(result: Tensor | tuple[Tensor, Tensor]) -> Tensor:
    return result[0] if isinstance(result, tuple) else result


def _gap(actual: Tensor, expected: Tensor, floor: Tensor) -> Tensor:
    """The largest error of a vector along the last axis, as a share of its norm or of `floor`."""
    actual, expected = actual.detach().float(), expected.detach().float()
    return torch.max((actual - expected).norm(dim=-1) / torch.maximum(expected.norm(dim=-1), floor.detach() + 1e-30))
