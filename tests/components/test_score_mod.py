"""`score_mod` and `return_lse` on every backend, against the formula."""

import math
from dataclasses import replace

import pytest
import torch

import plugformer
from plugformer.components.model.score_mods import combined
from plugformer.plugins.flash.backend import Flash
from plugformer.plugins.sparse import flex
from plugformer.plugins.sparse.arrangement import arrange
from support import assert_close, small, tokens
from support.attention import BACKENDS, backend, request

N = 300
COLUMNS = torch.arange(N)
SIGHTS = {
    "causal": {},
    "cached": {"queries": 230},
    "untidy": {"mask": torch.stack([COLUMNS > 140, COLUMNS % 5 > 0]), "documents": COLUMNS // 170},
    "dilated": {"pattern": plugformer.component("pattern", "dilated", window=9), "mask": COLUMNS % 7 > 0},
    "marked": {
        "causal": False,
        "pattern": plugformer.component("pattern", "longformer", window=9),
        "marks": COLUMNS % 90 == 5,
    },
}


def rule(score, query, key):
    score *= query["gain"]  # in place
    return 2 * score.tanh() + key["shift"] * query["head"] + key["all"] * 0.01 * (query["position"] - key["position"])


def setting(name, device="cpu", dtype=torch.float64):
    described = {k: v.to(device) if isinstance(v, torch.Tensor) else v for k, v in SIGHTS[name].items()}
    queries = described.pop("queries", N)
    shapes = [(2, 4, queries, 8), (2, 2, N, 8), (2, 2, N, 6), (2, 4, queries), (2, 2, N), (1, 1, N)]
    inputs = [torch.randn(shape, dtype=dtype).to(device).requires_grad_() for shape in shapes]
    bias = plugformer.component("positional", "t5", heads=4, causal=False).to(device, dtype)
    asked = request(*inputs[:3], positional=bias, **described)
    mod = plugformer.ScoreMod(rule, {"gain": inputs[3]}, {"shift": inputs[4], "all": inputs[5]})
    asked = replace(asked, score_mod=combined([mod], asked.sight, *inputs[:2], "test"), return_lse=True)
    return asked, [*inputs, bias.table.weight]


def formula(asked, *inputs):
    """In float64, whatever the inputs' type."""
    query, key, value, gain, shift, every, table = (tensor.double() for tensor in inputs)
    key, value, shift = (t.repeat_interleave(2, 1) for t in (key, value, shift))
    sight, head = asked.sight, torch.arange(4, device=query.device)[:, None, None]
    distance = sight.queries.positions[:, None, :, None] - sight.keys.positions[:, None, None]
    scores = 2 * (query @ key.mT / math.sqrt(8) * gain[..., None]).tanh() + shift[:, :, None] * head
    terms = (
        scores + every[:, :, None] * 0.01 * distance + table[sight.positional.bucket(-distance), head]
    ).exp() * sight.mask()
    total = terms.sum(-1)
    safe = total.masked_fill(total == 0, 1)
    return terms @ value / safe[..., None], safe.log().masked_fill(total == 0, -math.inf)


def with_gradients(results, inputs):
    out, lse = results
    return [out, lse.sigmoid(), *torch.autograd.grad(out.sin().sum() + (lse - 5).sigmoid().sum(), inputs)]


@pytest.mark.parametrize("captures", [False, True], ids=["tiles", "strips"])
@pytest.mark.parametrize("name", BACKENDS)
@pytest.mark.parametrize("sight", SIGHTS)
def test_every_backend_equals_the_formula(sight, name, captures, device):
    asked, inputs = setting(sight, device)
    asked = replace(asked, score_mod=replace(asked.score_mod, captures_gradients=captures))
    actual = with_gradients(backend(name).plan(asked)(*inputs[:3]), inputs)
    for found, wanted in zip(actual, with_gradients(formula(asked, *inputs), inputs), strict=True):
        assert_close(found, wanted, 1e-10)


@pytest.mark.parametrize("sight", SIGHTS)
def test_flex_attention_equals_the_formula(sight, device, monkeypatch):
    """A CPU has no kernel for its backward pass, but can trace that and run it unfused once the check is off."""
    torch.compiler.reset()
    if device.type == "cpu":
        monkeypatch.setattr(torch.nn.attention.flex_attention, "_validate_device", lambda *tensors: None)
        monkeypatch.setattr(
            flex, "flex_attention", torch.compile(flex.flex_attention, backend="aot_eager", fullgraph=True)
        )
    asked, inputs = setting(sight, device, torch.float32)
    arrangement = arrange(asked.sight)
    arranged = arrangement.of(asked)
    actual = with_gradients(arrangement.around(flex.kernel(arranged, flex.block_mask(arranged)))(*inputs[:3]), inputs)
    for found, wanted in zip(actual, with_gradients(formula(asked, *inputs), inputs), strict=True):
        assert_close(found, wanted)


def model_with(mix, *overrides):
    """`mix(self, attend)` is given a function of attend's keyword arguments."""

    class Custom(plugformer.SoftmaxAttention):
        def __init__(self, dim: int, heads: int):
            super().__init__(dim, heads)
            self.cap = torch.nn.Parameter(torch.ones(heads))

        def mix_values(self, query, key, value, context):
            return mix(self, lambda **options: context.attend(query, key, value, **options))

    plugformer.register("attention", "custom", Custom)
    return small("attention=custom", "depth=1", *overrides)


def in_a_loop(self, attend):
    out = 0
    for gain in (0.5, 2.0):
        out = out + attend(score_mod=lambda score, query, key: score * gain)  # noqa: B023
    return out


RULES = {
    "a captured parameter": lambda self, attend: attend(score_mod=lambda s, q, k: s * self.cap[q["head"]]),
    "a learned number": lambda self, attend: attend(
        score_mod=lambda s, q, k: s * q["c"], query_data={"c": self.cap[0]}
    ),
    "a variable that moves on": in_a_loop,
    "no use of the score": lambda self, attend: attend(score_mod=lambda s, q, k: k["position"] / 9),
    "NaN where hidden": lambda self, attend: attend(
        score_mod=lambda s, q, k: s - (q["position"] - k["position"]).sqrt()
    ),
    "hiding all of a row": lambda self, attend: attend(
        score_mod=lambda s, q, k: torch.where(k["position"] < q["position"], s, -math.inf)
    ),
}


@pytest.mark.parametrize("name", ["flash", "sparse"])
@pytest.mark.parametrize("case", RULES)
def test_awkward_rules_keep_every_gradient(case, name, registry):
    results = []
    for each in (name, "reference"):
        model = model_with(RULES[case], f"backend={each}").double()
        total = model(tokens(1, N)).logits.sin().sum()
        results.append(torch.autograd.grad(total, list(model.parameters()), materialize_grads=True))
    for actual, expected in zip(*results, strict=True):
        assert expected.isfinite().all()
        assert_close(actual, expected, 1e-10)


def test_under_autocast_scores_are_float32_and_data_keeps_its_type(registry):
    seen = set()

    def noting(score, query, key):
        seen.add((score.dtype, query["c"].dtype))
        return score

    model = model_with(lambda self, attend: attend(score_mod=noting, query_data={"c": self.cap[None, :, None]}))
    for length in (5, N):
        with torch.autocast("cpu", torch.bfloat16):
            model(tokens(1, length)).logits.sum().backward()
    assert seen == {(torch.float32, torch.float32)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"query_data": {"c": torch.ones(1, 4, 5)}}, "no score_mod"),
        ({"score_mod": rule, "key_data": {"c": torch.ones(1, 4, 3)}}, r"must fit \[1, 4, 5\].*context.recall"),
        ({"score_mod": rule, "query_data": {"c": torch.ones(4, 5)}}, r"has shape \[4, 5\]"),
        ({"score_mod": rule, "query_data": {"head": torch.ones(1, 4, 5)}}, "may not hold 'head'"),
    ],
)
def test_bad_data_is_refused(options, message, registry):
    with pytest.raises(plugformer.PluginError, match=message):
        model_with(lambda self, attend: attend(**options))(tokens(1, 5))


@pytest.mark.parametrize("base", [plugformer.Backend, Flash])
@pytest.mark.parametrize("options", [{"score_mod": lambda s, q, k: 2 * s}, {"return_lse": True}], ids=min)
def test_a_backend_that_has_not_opted_in_declines_and_auto_passes_it_over(base, options, registry):
    class Older(base):
        def preference(self, request):
            return 100

        def plan(self, request):
            raise AssertionError("it would have ignored what was asked")

    def mix(self, attend):
        result = attend(**options)
        return result[0] if isinstance(result, tuple) else result

    plugformer.register("backend", "older", Older)
    with pytest.raises(plugformer.BackendError, match=f"backend=older.*{min(options)}"):
        model_with(mix, "backend=older")(tokens(1, 5))
    assert "flash" in model_with(mix)(tokens(1, 5)).kernels["decoder.layers.0.attention"]


@pytest.mark.parametrize(
    ("fault", "learned"), [("buffer", False), ("buffer", True), ("noise", False), (None, False), (None, True)]
)
def test_a_rule_that_has_changed_by_the_backward_pass_is_refused(registry, fault, learned):
    class Cools(plugformer.Modifier):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()), requires_grad=learned)
            self.register_buffer("factor", torch.ones(()))

        def modify_scores(self, x, context):
            def rule(score, query, key):
                noise = torch.rand_like(score) if fault == "noise" else 0
                return (score + noise + self.factor).tanh() * self.weight

            return plugformer.ScoreMod(rule)

    def gradients(backend):
        model = small("depth=1", "modifiers.cools=true", f"backend={backend}")
        total = model(tokens(1, 300)).logits.square().mean()
        cools = model.decoder.layers[0].attention.modifiers.cools
        cools.factor = cools.factor.mul_(2) if fault == "buffer" else 2 * cools.factor
        return torch.autograd.grad(total, model.embedding.tokens.weight)[0]

    plugformer.register("modifier", "cools", Cools)
    if fault is None:
        assert_close(gradients("flash"), gradients("reference"))
    else:
        with pytest.raises(plugformer.PluginError, match="other scores in the backward pass"):
            gradients("flash")
