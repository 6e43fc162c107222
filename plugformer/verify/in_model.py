"""Comparing each kernel that a model's forward pass uses with the plain formula, on that pass's own shapes."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from plugformer.components.architectures import Model
from plugformer.components.backends.auto import Auto
from plugformer.components.model.wiring import Wiring
from plugformer.registry.contracts.backend import Backend, Kernel, Request, refusal
from plugformer.registry.contracts.scan import Recurrence, Scan
from plugformer.verify import tolerances
from plugformer.verify.backends import OUTPUT, AttentionCall, SideBySide, compare_attention, compare_scan
from plugformer.verify.differences import vector_errors, whole_error

QUERIES = 32
"""A backend runs on the whole batch, and `reference` on this many queries at each end."""
SCANNED_TOKENS = 150
"""A scan is compared on this much of the first row: two chunks and a part of a third."""


@dataclass
class KernelMismatch(Exception):
    """A kernel differs from the formula by more than `tolerances.FIRST_BATCH`."""

    kernel: str
    layer: str
    quantity: str
    error: float
    tolerance: float
    request: Request | None = None
    """What a backend was asked. None for a scan."""


@contextmanager
def comparing_kernels(model: Model, precision: str) -> Iterator[None]:
    """A forward pass under this raises `KernelMismatch` at the first kernel that differs. Use it in eval mode."""
    for stack in model.stacks:
        stack.rewire()
    originals = [list(stack.visits) for stack in model.stacks]
    try:
        for stack in model.stacks:
            stack.visits[:] = [_compared(wiring, tolerances.FIRST_BATCH[precision]) for wiring in stack.visits]
        yield
    finally:
        for stack, visits in zip(model.stacks, originals, strict=True):
            stack.visits[:] = visits


def _compared(wiring: Wiring, tolerance: float) -> Wiring:
    scans = {
        name: scan if name == "recurrent" else _ComparedScan(scan, name, wiring.path, tolerance)
        for name, scan in wiring.scans.items()
    }
    return replace(wiring, backend=_ComparedBackend(wiring, tolerance), scans=scans)


class _ComparedScan(Scan):
    """Wraps a scan, and compares it on the first tokens of each call."""

    def __init__(self, scan: Scan, name: str, layer: str, tolerance: float) -> None:
        self.scan, self.name, self.layer, self.tolerance = scan, name, layer, tolerance

    def declines(self, recurrence: Recurrence) -> str | None:
        return self.scan.declines(recurrence)

    def preference(self, recurrence: Recurrence) -> float:
        return self.scan.preference(recurrence)

    def __call__(self, recurrence: Recurrence) -> tuple[Tensor, Tensor]:
        compared = compare_scan(self.scan, _first_tokens(recurrence))
        pairs = [*compared.results, *compared.gradients()]
        # Some are exactly zero, as the gradient of the first state is where a document starts.
        floor = 1e-6 * torch.stack([pair.expected.detach().float().norm() for pair in pairs]).max()
        if floor.isfinite():  # if not, the fault is the model's, and the run will report it
            for name, actual, expected in pairs:
                if not (error := whole_error(actual, expected, floor)) <= self.tolerance:
                    raise KernelMismatch(self.name, self.layer, name, error, self.tolerance)
        return self.scan(recurrence)


def _first_tokens(recurrence: Recurrence) -> Recurrence:
    row = {name: tensor[:1] for name, tensor in vars(recurrence).items() if tensor is not None}
    return replace(recurrence, **{name: t if name == "state" else t[:, :, :SCANNED_TOKENS] for name, t in row.items()})


class _ComparedBackend(Backend):
    """Wraps a backend, and compares each kernel that it plans when that is first called."""

    opts_in = frozenset({"score_mod", "return_lse"})

    def __init__(self, wiring: Wiring, tolerance: float) -> None:
        self.backend, self.layer, self.tolerance = wiring.backend, wiring.path, tolerance
        self.scan_kernel = wiring.backend.scan_kernel
        self.has_dropout = bool(getattr(wiring.attention, "dropout", 0))

    def declines(self, request: Request) -> str | None:
        return refusal(self.backend, request)

    def kernel_name(self, request: Request) -> str:
        return self.backend.kernel_name(request)

    def plan(self, request: Request) -> Kernel:
        kernel, compared = self.backend.plan(request), False

        def attend(query: Tensor, key: Tensor, value: Tensor) -> Any:
            nonlocal compared
            if not compared:
                compared = True
                call = AttentionCall(request, query, key, value)
                self._compare_for_validation(kernel, call)
                self._compare_for_training(call)
            return kernel(query, key, value)

        return attend

    def _compare_for_validation(self, kernel: Kernel, call: AttentionCall) -> None:
        """The batch's own queries, keys and values, without gradients."""
        query, key, value = (tensor.float().norm(dim=-1) for tensor in (call.query, call.key, call.value))
        largest_score = call.request.scale * query.max() * key.max()
        slack = (largest_score / tolerances.ORDINARY_SCORE).clamp(min=1)
        for name, actual, expected in _outputs_at_both_ends(kernel, call).results:
            if expected.isfinite().all():  # if not, the fault is the model's, and the run will report it
                error = vector_errors(actual, expected, value.mean()).max() / slack
                self._judge(self.backend, call.request, name, float(error))

    def _compare_for_training(self, like: AttentionCall) -> None:
        """With gradients, on random tensors of the same layout.

        A new model attends almost evenly, which would hide most faults. A trained one's tensors may be too large to
        tell a fault from rounding.
        """
        request = replace(like.request, gradients=True, scratch={})
        backend = self._backend_for_training(request)
        if refusal(backend, request) is not None:
            return
        generator = torch.Generator(like.query.device).manual_seed(0)

        def random(tensor: Tensor, std: float) -> Tensor:
            return torch.empty_like(tensor).normal_(0, std, generator=generator).requires_grad_()

        for_unit_scores = 1 / (abs(request.scale or 1) * like.query.shape[-1] ** 0.5)
        call = AttentionCall(request, random(like.query, for_unit_scores), random(like.key, 1), random(like.value, 1))
        with torch.enable_grad():
            compared = _outputs_at_both_ends(backend.plan(request), call)
        for name, actual, expected in compared.results:
            floor = expected.detach().norm(dim=-1).mean()
            self._judge(backend, request, name, float(vector_errors(actual, expected, floor).max()))
        upstream = compared.random_upstream(torch.Generator().manual_seed(0))
        floor = 0.1 * upstream[-1].float().norm()
        for name, actual, expected in compared.gradients(upstream):
            self._judge(backend, request, name, whole_error(actual, expected, floor))

    def _backend_for_training(self, request: Request) -> Backend:
        """Dropout cannot be compared here, but `auto` may choose another backend for its sake."""
        if self.has_dropout and isinstance(self.backend, Auto):
            return self.backend.backends[self.backend.choose(replace(request, dropout=0.5))]
        return self.backend

    def _judge(self, backend: Backend, request: Request, quantity: str, error: float) -> None:
        if not error <= self.tolerance:
            raise KernelMismatch(backend.kernel_name(request), self.layer, quantity, error, self.tolerance, request)


def _outputs_at_both_ends(kernel: Kernel, call: AttentionCall) -> SideBySide:
    """The output for the first queries and for the last, beside that of `reference` in float32."""
    length = call.query.shape[2]
    ranges = [slice(first, min(first + QUERIES, length)) for first in sorted({0, max(0, length - QUERIES)})]
    compared = compare_attention(kernel, call, call.in_float32(), ranges)
    return replace(compared, results=[pair for pair in compared.results if pair.name == OUTPUT])
