"""One call of a backend against `reference` in float64, on the same rounded inputs, query by query."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from plugformer.components.backends.reference import Reference
from plugformer.components.patterns import Dilated, Local, Longformer
from plugformer.components.positional.alibi import ALiBi
from plugformer.components.positional.t5 import T5Bias
from plugformer.components.seeds import stream
from plugformer.conformance.comparison import Violation, vector_errors
from plugformer.conformance.device.case import Mode, Outcome
from plugformer.registry.contracts.attention import Heads
from plugformer.registry.contracts.backend import Backend, Request, refusal
from plugformer.registry.contracts.positional import Positional
from plugformer.registry.contracts.score_mod import ScoreMod
from plugformer.registry.contracts.sight import Sight, Span

ROWS, HEADS, CACHED, RATE = 2, 4, 37, 0.25
PATTERNS = {
    "window": Local(window=11),
    "dilated": Dilated(window=6, dilation=3),
    "longformer": Longformer(window=11, global_tokens=2),
}
SHARPNESS = 2.0
"""The std of the scores. A few keys then dominate each query, so a wrong mask gives a large error."""
TOLERANCES = {"float32": 1e-4, "tf32": 8 * 2**-10, "float16": 4 * 2**-10, "bfloat16": 4 * 2**-7}
"""The relative error allowed in a query's result. Half precision gets 4 ulps, since a fused kernel rounds the bias,
the weights and the result. TF32 gets 8, since it may truncate where float16 rounds. Float32's allows for long sums and
fast exponentials. Gradients are rounded twice as often, and get twice as much."""


@dataclass(frozen=True)
class Call:
    """A request, in words."""

    features: str
    """Joined by +, from: causal, padding, documents, the `PATTERNS`, alibi, t5, score_mod, lse, dropout, `cached`
    for keys before the queries, `step` for the last query alone, and `cross` for keys of another sequence."""
    length: int
    width: int = 64
    key_heads: int = HEADS
    gradients: bool = False

    def __contains__(self, feature: str) -> bool:
        return feature in self.features.split("+")

    def __str__(self) -> str:
        shape = f"queries={self.queries} keys={self.keys} heads={HEADS}:{self.key_heads} width={self.width}"
        return f"{self.features} {shape} {'backward' if self.gradients else 'inference'}"

    @property
    def queries(self) -> int:
        return 1 if "step" in self else self.length

    @property
    def keys(self) -> int:
        return self.length + CACHED * ("cached" in self or "cross" in self)


def compare(backend: Backend, call: Call, mode: Mode, outcome: Outcome) -> None:
    hardware = mode.hardware
    rounding = torch.float16 if hardware.tf32 else hardware.dtype  # which has TF32's 10 bits
    drawn = {name: tensor.to(rounding).to(hardware.dtype) for name, tensor in _draw(call).items()}
    given = {name: t.to(hardware.device, copy=True).requires_grad_(call.gradients) for name, t in drawn.items()}
    exact = {name: t.to(hardware.device, torch.float64).requires_grad_(call.gradients) for name, t in drawn.items()}
    request = _request(call, given)
    if (reason := refusal(backend, request)) is not None:
        outcome.skipped = f"{type(backend).__name__} declines: {reason}"
        return
    outcome.kernels = {backend.kernel_name(request)}
    with torch.set_grad_enabled(call.gradients):
        actual = _results(backend, request, given)
        outcome.kernels = {backend.kernel_name(request)}  # it may have fallen back on another
        formula = replace(_request(call, exact), dropout=0.0)
        if "dropout" in call:
            weights = _results(Reference(), formula, exact | {"value": exact["value"].detach()})["result"]
            value = exact["value"].repeat_interleave(HEADS // call.key_heads, 1)
            expected = {"result": (weights * _kept(actual["result"], weights) / (1 - RATE)) @ value}
        else:
            expected = _results(Reference(), formula, exact)
        if actual["result"].dtype != hardware.dtype:
            raise Violation(f"the result is {actual['result'].dtype}")
        tolerance = TOLERANCES[hardware.precision]
        _judge(actual, expected, tolerance, outcome, {})
        if call.gradients:
            upstream = [torch.randn(result.shape).to(hardware.device, hardware.dtype) for result in expected.values()]
            found, wanted = _gradients(actual, upstream, request, given), _gradients(expected, upstream, formula, exact)
            # Where one key takes nearly all the weight, these two are small differences of terms of this size.
            terms = {"query": upstream[0].double(), "key": SHARPNESS * wanted["gradient of the value"]}
            least = {f"gradient of the {name}": term.norm(dim=-1) for name, term in terms.items()}
            _judge(found, wanted, 2 * tolerance, outcome, least)


def _draw(call: Call) -> dict[str, Tensor]:
    """Laid out as a model's are, with the heads of one token together."""

    def heads(count: int, length: int) -> Tensor:
        return torch.randn(ROWS, length, count, call.width).transpose(1, 2)

    drawn = {"query": SHARPNESS * heads(HEADS, call.queries)}
    drawn |= {name: heads(call.key_heads, call.keys) for name in ("key", "value")}
    if "dropout" in call:  # with the identity for values, the result shows which weights were dropped
        drawn["value"] = torch.eye(call.keys).repeat(ROWS, call.key_heads, 1, 1)
    if "score_mod" in call:
        drawn |= {"gain": 2 + torch.rand(ROWS, HEADS, call.queries), "shift": torch.randn(ROWS, 1, call.keys)}
    return drawn


def _request(call: Call, tensors: dict[str, Tensor]) -> Request:
    query, value = tensors["query"], tensors["value"]
    keys, offset = _span(call, query.device), call.keys - call.queries
    if "cross" in call:
        order = torch.arange(call.queries, device=query.device)[None]
        sight = Sight(Span(order, order), keys)
    else:
        pattern = next((pattern for name, pattern in PATTERNS.items() if name in call), None)
        sight = Sight(
            keys.map(lambda t: t[:, offset:]), keys, "causal" in call, pattern, _bias(call, query), offset, True
        )
    heads = Heads(HEADS, call.key_heads, call.width, value.shape[3], 0)
    request = Request(
        sight=sight,
        batch=ROWS,
        heads=heads,
        scale=call.width**-0.5,
        device=query.device,
        dtype=query.dtype,
        gradients=call.gradients,
    )
    rule = ScoreMod(_capped, {"gain": tensors["gain"]}, {"shift": tensors["shift"]}) if "score_mod" in call else None
    return replace(request, dropout=RATE * ("dropout" in call), score_mod=rule, return_lse="lse" in call)


def _capped(score: Tensor, query: Mapping[str, Tensor], key: Mapping[str, Tensor]) -> Tensor:
    return query["gain"] * (score / 3).tanh() + key["shift"]


def _span(call: Call, device: torch.device) -> Span:
    """One row is padded on the left and one within, so that the last query of each is real."""
    columns, length = torch.arange(call.keys, device=device), call.keys
    mask = torch.stack([columns >= length // 3, (length - columns) % 5 != 3]) if "padding" in call else None
    documents = torch.stack([columns * 3 // length, columns // 50]) if "documents" in call else None
    real = torch.ones_like(columns)[None] if mask is None else mask.long()
    order = real.cumsum(1) - real
    if documents is not None:
        order = order.expand(ROWS, -1)
        order = order - order.gather(1, torch.searchsorted(documents, documents))
    return Span(order, order, mask, documents)


def _bias(call: Call, query: Tensor) -> Positional | None:
    if "t5" not in call:
        return ALiBi(HEADS) if "alibi" in call else None
    with stream("table"), torch.no_grad():
        bias = T5Bias(HEADS, "causal" in call)
        for table in bias.parameters():
            table.copy_(torch.randn(table.shape).bfloat16())  # values that every precision holds
    # Training keeps its weights in float32, and inference casts them.
    return bias.to(query.device, torch.promote_types(query.dtype, torch.float32) if call.gradients else query.dtype)


def _results(backend: Backend, request: Request, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    result = backend.plan(request)(tensors["query"], tensors["key"], tensors["value"])
    if not request.return_lse:
        return {"result": result}
    # A query that sees no key has minus infinity, which cannot be subtracted.
    return {"result": result[0], "log-sum-exp": result[1].masked_fill(result[1].isneginf(), -1.0)}


def _kept(dropped: Tensor, weights: Tensor) -> Tensor:
    counted = (dropped == 0)[weights > 1e-3]  # smaller weights may round to zero
    if abs((share := float(counted.float().mean())) - RATE) > 6 * (RATE * (1 - RATE) / len(counted)) ** 0.5:
        raise Violation(f"dropout={RATE} drops {share:.0%} of the weights")
    return dropped != 0


def _gradients(
    results: dict[str, Tensor], upstream: list[Tensor], request: Request, inputs: dict[str, Tensor]
) -> dict[str, Tensor]:
    inputs = inputs | dict(zip(["bias"], request.bias_parameters, strict=False))
    upstream = [gradient.to(result.dtype) for gradient, result in zip(upstream, results.values(), strict=True)]
    found = torch.autograd.grad(list(results.values()), list(inputs.values()), upstream, materialize_grads=True)
    return {f"gradient of the {name}": gradient for name, gradient in zip(inputs, found, strict=True)}


def _judge(
    actual: dict[str, Tensor], expected: dict[str, Tensor], tolerance: float, outcome: Outcome, least: dict[str, Tensor]
) -> None:
    """A tensor with a vector for each token is judged by token. The others are sums of such, and are judged whole."""
    for name, wanted in expected.items():
        if (found := actual[name]).shape != wanted.shape:
            raise Violation(f"the {name} has shape {list(found.shape)}, and not {list(wanted.shape)}")
        by_token = wanted.ndim == 4 or name == "log-sum-exp"
        shape = (*wanted.shape[:3], -1) if by_token else (1, 1, 1, -1)
        errors = vector_errors(found.reshape(shape), wanted.reshape(shape), least.get(name)).amax((0, 1))
        outcome.margin = max(outcome.margin, (worst := float(errors.max())) / tolerance)
        if worst > tolerance:
            wrong = (errors > tolerance).nonzero()[:, 0].tolist()
            places = ", ".join(map(str, wrong[:5])) + f" and {len(wrong) - 5} more" * (len(wrong) > 5)
            where = f" at token {places} (of 0 to {len(errors) - 1})" * by_token
            raise Violation(f"the {name} is off by {worst:.1e} of its size{where}; {tolerance:.1e} is allowed")
