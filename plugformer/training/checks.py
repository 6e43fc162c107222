"""Probing a model for leaks from the future, which would look like a win."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from plugformer.blueprint import Blueprint
from plugformer.components.architectures import Model
from plugformer.components.backends.auto import Auto
from plugformer.components.backends.reference import Reference
from plugformer.components.model.evaluation_mode import evaluating
from plugformer.components.model.wiring import Wiring
from plugformer.components.scans import Recurrent
from plugformer.components.seeds import same_noise, stream
from plugformer.composition.spec import ModelSpec
from plugformer.identity.plugins import plugins_used
from plugformer.registry.contracts.backend import Backend, Kernel, Request, refusal
from plugformer.registry.contracts.scan import Recurrence, Scan
from plugformer.registry.contracts.training import Batch, Task
from plugformer.registry.errors import BackendError, ConfigError, PlugformerError
from plugformer.training.devices.hardware import Hardware
from plugformer.training.job import Job
from plugformer.verify.scans import opening, outputs_and_gradients
from plugformer.verify.trial import gradient_reaches

ROWS, LONGEST, VOCABULARY = 2, 512, 1024
HALVINGS, LARGEST_LOGIT = 8, 1e4
TOLERANCE = 1e-4
"""Of the largest logit. A causal model usually gives exactly 0, but a mixture of experts regroups its tokens."""
ROUNDING = " So little may be rounding: see whether the part works in less than float32."


def _shallow(job: Job) -> ModelSpec:
    """Each distinct layer once, since causal layers in sequence are causal, and a small vocabulary.

    A plugin's layers are all kept: they may differ by their place in the stack, or read what earlier ones left.
    """
    spec = job.blueprint.spec
    if uses_plugin_parts(job):
        return spec
    if spec.vocab_size > VOCABULARY:  # the settings for generation name tokens that it would lack
        spec = replace(spec, vocab_size=VOCABULARY, start_token=spec.start_token and 0, eos=None, processors=())
    return replace(spec, stacks=tuple(replace(s, layers=tuple(dict.fromkeys(s.layers)), loops=1) for s in spec.stacks))


def uses_plugin_parts(job: Job) -> bool:
    """Whether the model holds a plugin's part. The test suite already shows that the bundled parts are causal."""
    return bool(plugins_used(job.blueprint.spec.choices(), job.config.registry))


def probe_once(job: Job, passed: set[ModelSpec]) -> Exception | None:
    """Probe a model unless an equal one is in `passed`. A crash is returned, and its run will then report it."""
    if (spec := _shallow(job)) not in passed:
        try:
            probe(job)
        except PlugformerError:
            raise
        except Exception as error:
            return error
        passed.add(spec)
    return None


def refuse_leaks(job: Job, action: str) -> None:
    """Probe a single model, if it is in doubt, before it is trained or scored."""
    try:
        if uses_plugin_parts(job):
            probe(job)
    except ConfigError as error:
        raise ConfigError(f"This model cannot be {action}: {error}") from None


@torch.no_grad()
def probe(job: Job) -> None:
    """Refuse a model whose predictions move with later tokens or with other rows, in evaluation or in training."""
    outline = job.blueprint.outline()
    if not (outline.causal and outline.head.predicts_tokens):
        return
    spec, device = _shallow(job), job.hardware.device
    limits = [stack.limit for stack in outline.stacks if stack.limit is not None]
    length = min(LONGEST, *limits, max((job.run.train.length, *job.run.eval.lengths)))
    with stream("causality"):
        model = perturb_weights(Blueprint(spec, job.blueprint.registry).create()).to(device)
        tokens = torch.randint(spec.vocab_size, (ROWS, length)).to(device)
        others = (tokens + torch.randint(1, max(2, spec.vocab_size), (ROWS, length)).to(device)) % spec.vocab_size
    half = job.hardware.cuda and job.hardware.dtype != torch.float32  # some GPU kernels run in nothing else

    source = {"source": tokens} if model.reads_source else {}

    @contextmanager
    def seeded(seed: int) -> Iterator[None]:
        with same_noise("causality", seed), torch.autocast(device.type, job.hardware.dtype, enabled=half):
            job.hardware.seed(seed)
            yield

    def logits(inputs: Tensor, seed: int = 0) -> Tensor:
        with seeded(seed):
            out: Tensor = model(inputs, **source).logits.float()
        return out

    def is_noise(moved: Tensor, original: Tensor, changed: Tensor) -> bool:
        """A part such as RReLU draws only for some inputs, so that other tokens give every token other noise."""
        if moved > 2 * (logits(tokens, seed=1) - original).abs().max():
            return False
        with seeded(0):
            return not gradient_reaches(model, {"inputs": tokens, **source}, changed)

    tolerance = max(TOLERANCE, 2 * torch.finfo(job.hardware.dtype).eps) if half else TOLERANCE
    for training in (False, True) if job.run.train.steps else (False,):
        _set_mode(model, training)
        original = logits(tokens)
        for _ in range(HALVINGS):  # without a real norm, such large weights overflow, and NaN would hide any leak
            if original.abs().max() < LARGEST_LOGIT:
                break
            for parameter in model.parameters():
                parameter.mul_(0.5)
            original = logits(tokens)
        allowed = tolerance * original.abs().max() + 10 * (logits(tokens) - original).abs().max()
        for changed, fault, change in _trials(length):
            changed = changed.to(device)
            moved = (logits(torch.where(changed, others, tokens)) - original)[~changed].abs().max()
            if moved > allowed and not is_noise(moved, original, changed):
                hint = ROUNDING if moved < 10 * tolerance * original.abs().max() else ""
                raise ConfigError(
                    f"it {fault}{' in training mode' if training else ''}. Changing {change} by {float(moved):.2g}, "
                    f"so its loss would mean nothing.{hint} `plugformer check KIND=NAME` tests a component further."
                )


def _trials(length: int) -> Iterator[tuple[Tensor, str, str]]:
    """Which tokens to change, and what it shows if any other's logits move."""
    row, column = torch.meshgrid(torch.arange(ROWS), torch.arange(length), indexing="ij")
    for cut in sorted({1, length // 3, length // 2 + 1, length - 1} & {*range(1, length)}):
        yield column >= cut, "leaks the future", f"the tokens from position {cut} on moved the logits before it"
    for changed in (0, ROWS - 1):
        yield row == changed, "leaks between the rows of a batch", "one row's tokens moved another's logits"


def perturb_weights(model: Model) -> Model:
    """Add noise to the weights. A gate that starts at zero would otherwise hide a leak until training opened it."""
    for parameter in model.parameters():
        spread = parameter.shape[-1] ** -0.5 if parameter.ndim > 1 else 0.3
        parameter.add_(torch.randn_like(parameter), alpha=spread)
    return model


def _set_mode(model: Model, training: bool) -> None:
    for module in model.train(training).modules():
        if isinstance(module, nn.Dropout):
            module.eval()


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
