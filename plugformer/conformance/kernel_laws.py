"""The laws of kernels: attention backends, and scans for linear recurrences."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations, product

import torch
import torch.nn.functional as F

from plugformer.conformance.check import law
from plugformer.conformance.comparison import Violation
from plugformer.conformance.subject import LONG, Subject
from plugformer.registry.contracts.attention import Heads
from plugformer.registry.contracts.backend import Backend, Request, refusal
from plugformer.registry.contracts.scan import SCAN_EXTRAS, Recurrence, Scan
from plugformer.registry.contracts.score_mod import ScoreMod
from plugformer.registry.contracts.sight import Span
from plugformer.registry.errors import BackendError
from plugformer.verify.backends import (
    AttentionCall,
    SideBySide,
    as_leaves,
    compare_attention,
    compare_scan,
    random_choice,
)

DROPOUT, DROPOUT_LENGTH = 0.25, 64
SCAN_LENGTHS = (2, 63, 64, 65, 128, 150)
"""On and off the usual sizes of a chunk."""
ROWS, HEADS, KEY_WIDTH, VALUE_WIDTH = 2, 4, 32, 64
WIDER_SCANS = ((3, HEADS), (70, HEADS // 2))
"""Lengths and key heads, for each set of features that a scan opts in to."""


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
        for gradients, size in product((False, True), (1, length, LONG)):
            try:
                with torch.set_grad_enabled(gradients):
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
    size, backend = DROPOUT_LENGTH, _backend(subject)
    subject.input_in_use = f"{size} random queries and keys, with dropout={DROPOUT}"
    request = replace(_request(subject, size, Heads(HEADS, HEADS, size, size, 0), scale=0.02), dropout=DROPOUT)
    if (reason := refusal(backend, request)) is not None:
        subject.skips.append(f"it declines dropout: {reason}")
        return
    query, key = torch.randn(2, ROWS, HEADS, size, size).to(subject.device, subject.dtype)
    value = torch.eye(size).to(query).repeat(ROWS, HEADS, 1, 1)
    call = AttentionCall(request, query.requires_grad_(), key.requires_grad_(), value.requires_grad_())
    compared = _compare(backend, call)
    share = float(compared.dropped(above=0).float().mean())
    if abs(share - DROPOUT) > 0.05:
        raise Violation(f"it drops {share:.0%} of the weights")
    _expect_equal(subject, compared)


@law(
    "extras",
    "A backend that opts in to `score_mod`, `return_lse` or `chosen` equals `reference` with them, in results and "
    "gradients.",
    "The rule is applied after the bias or the mask, its data gets no gradient, the log-sum-exp is in base 2 or "
    "has no gradient, or keys are seen that were not chosen or that causality hides.",
    shrinks=False,
    applies=lambda subject: bool(_backend(subject).opts_in),
)
def extras(subject: Subject, length: int) -> None:
    backend, size = _backend(subject), max(length, LONG)
    shapes = [(ROWS, HEADS, size, 8), (ROWS, 2, size, 8), (ROWS, 2, size, 8), (ROWS, HEADS, size), (ROWS, 1, size)]
    query, key, value, gain, shift = (torch.randn(s).to(subject.device, subject.dtype).requires_grad_() for s in shapes)
    rule = ScoreMod(lambda score, q, k: q["gain"] * score.tanh() + k["shift"], {"gain": gain}, {"shift": shift})
    plain = _request(subject, size, Heads(HEADS, 2, 8, 8, 0), scale=0.5)
    requests = {"score_mod": replace(plain, score_mod=rule), "return_lse": replace(plain, return_lse=True)}
    requests["chosen"] = replace(plain, chosen=random_choice(plain.sight, query, key))
    read_by_rule = {"the rule's data for queries": gain, "the rule's data for keys": shift}
    for name, request in requests.items():
        subject.input_in_use = f"{size} random queries and keys, with {name}"
        if (reason := refusal(backend, request)) is None:
            _expect_equal(subject, _compare(backend, AttentionCall(request, query, key, value, read_by_rule)))
        elif name in backend.opts_in:
            subject.skips.append(f"it declines {name}: {reason}")


def _backend(subject: Subject) -> Backend:
    return subject.model.stacks[0].wirings[0].backend


@torch.enable_grad()
def _compare(backend: Backend, call: AttentionCall) -> SideBySide:
    """Planning needs gradients too, since a backend may compute a learned bias there."""
    return compare_attention(backend.plan(call.request), call)


def _expect_equal(subject: Subject, compared: SideBySide, gradients: bool = True) -> None:
    for name, actual, expected in compared.results:
        subject.expect_equal(actual, expected, f"{name} differs")
    for name, actual, expected in compared.gradients() if gradients else ():
        subject.expect_equal(actual, expected, f"{name} differs")


def _request(subject: Subject, size: int, heads: Heads, scale: float) -> Request:
    order = torch.arange(size, device=subject.device)[None]
    sight = subject.model.stacks[0].wirings[0].sight(Span(order, order), Span(order, order), 0, True)
    return Request(
        sight=sight, batch=ROWS, heads=heads, scale=scale, device=subject.device, dtype=subject.dtype, gradients=True
    )


@law(
    "recurrence",
    "A scan equals the recurrence, token by token, in its outputs, its last state and its gradients.",
    "It ignores the first state, `beta` or shared key heads, mishandles a last chunk that is not full, or takes the "
    "difference of two sums of `log_decay` that are minus infinity.",
    shrinks=False,
    sized=False,
)
def recurrence(subject: Subject, length: int) -> None:
    scan = subject.entry("scan").create_with_defaults()
    for (index, length), delta in product(enumerate(SCAN_LENGTHS), (False, True)):
        _compare_scan(subject, scan, length, (HEADS, HEADS // 2, 1)[index % 3], delta, ())


@law(
    "wider_recurrence",
    "A scan equals the recurrence with all that it opts in to, alone and together, even under strong decay.",
    "It divides by a product of decays, which overflows; decays once for each write, and not for each token; or takes "
    "the low-rank term from the state after the decay.",
    shrinks=False,
    sized=False,
    applies=lambda subject: bool(subject.entry("scan").cls.opts_in),
)
def wider_recurrence(subject: Subject, length: int) -> None:
    scan = subject.entry("scan").create_with_defaults()
    if unknown := set(scan.opts_in) - SCAN_EXTRAS:
        raise Violation(f"its opts_in has {sorted(unknown)}, and may have only {sorted(SCAN_EXTRAS)}")
    sets = [extras for size in (1, 2, 3) for extras in combinations(sorted(scan.opts_in), size)]
    for extras, delta, (length, key_heads) in product(sets, (False, True), WIDER_SCANS):
        _compare_scan(subject, scan, length, key_heads, delta, extras)


def _compare_scan(
    subject: Subject, scan: Scan, length: int, key_heads: int, delta: bool, extras: Sequence[str]
) -> None:
    beta = "with beta" if delta else "without beta"
    subject.input_in_use = ", ".join([f"{length} tokens and {key_heads} key heads", beta, *extras])
    for gradients in (False, True):
        given = as_leaves(random_recurrence(subject.device, subject.dtype, length, key_heads, delta, extras), gradients)
        with torch.set_grad_enabled(gradients):
            reason = scan.declines(given)
        if reason is None:
            _expect_equal(subject, compare_scan(scan, given, gradients=gradients), gradients)
        else:
            subject.skips.append(reason)


def random_recurrence(
    device: torch.device, dtype: torch.dtype, length: int, key_heads: int, delta: bool, extras: Sequence[str] = ()
) -> Recurrence:
    """The heads range from remembering for long to forgetting at once. The second row holds several documents."""
    writes = length * (2 + length % 2 if "multiple_writes" in extras else 1)
    query, key = F.normalize(torch.randn(2, ROWS, key_heads, writes, KEY_WIDTH), dim=-1)
    value = torch.randn(ROWS, HEADS, writes, VALUE_WIDTH)
    channels = KEY_WIDTH if "channel_decay" in extras else 1
    log_decay = -torch.rand(ROWS, HEADS, length, channels) * torch.logspace(-2, 1, HEADS)[:, None, None]
    if channels > 1:
        log_decay[..., :4] = torch.tensor([0, -20, -1000, -torch.inf])
    log_decay[1, :, 1::21] = -torch.inf
    beta, state = 2 * torch.rand(ROWS, HEADS, writes), torch.randn(ROWS, HEADS, KEY_WIDTH, VALUE_WIDTH)
    low_rank = None
    if "low_rank" in extras:  # as in RWKV-7
        r = F.normalize(torch.randn(ROWS, HEADS, length, KEY_WIDTH), dim=-1)
        r[1, :, 1::21] = 0
        low_rank = -torch.rand_like(r) * r, r
    query = query[:, :, :length].contiguous()
    drawn = Recurrence(query, key, value, log_decay.squeeze(3), beta if delta else None, state, low_rank)
    exact = torch.promote_types(dtype, torch.float32)
    return drawn.map(lambda name, tensor: tensor.to(device, dtype if name in ("query", "key", "value") else exact))
