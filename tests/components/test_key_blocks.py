"""Keys chosen by the data: `key_blocks` and `attend(chosen=)`, against loops over the tokens."""

import math

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import plugformer
from plugformer.analysis.costs import costs
from plugformer.components.model.key_blocks import top_k
from plugformer.conformance import checks, composition_checks
from support import assert_close, gradients_of, small, tokens

LENGTH = 90
COLUMNS = torch.arange(LENGTH)
RAGGED = {
    "mask": torch.stack([(COLUMNS % 7 != 3) & (COLUMNS > 4) & (COLUMNS < 85), COLUMNS < 0, COLUMNS >= 0]),
    "documents": torch.stack([COLUMNS // 37, COLUMNS * 0, (COLUMNS > 15).long() + (COLUMNS > 16)]),
}


class Probe(plugformer.SoftmaxAttention):
    """Hands its tensors and its context to `act`."""

    def mix_values(self, query, key, value, context):
        return self.act(query, key, value, context)


@pytest.fixture
def probing(registry):

    class Grouped(Probe):
        def __init__(self, dim: int, heads: int):
            super().__init__(dim, heads, 2)

    plugformer.register("attention", "probe", Grouped)

    def build(act, *overrides):
        model = small("attention=probe", "depth=1", "max_length=1024", *overrides)
        model.stacks[0].layers[0].attention.act = act
        return model

    return build


def numbered(size, mask, documents):
    """Each token's block and the first block of its document, or -1 for padding."""
    own, first = torch.full((2, *mask.shape), -1)
    for row in range(len(mask)):
        block, document = -1, None
        for column in mask[row].nonzero()[:, 0].tolist():
            if documents[row, column] != document:
                document, start, taken = documents[row, column], block + 1, 0
            block += taken % size == 0
            own[row, column], first[row, column], taken = block, start, taken + 1
    return own, first


@pytest.mark.parametrize("size", [1, 4, 200])
@pytest.mark.parametrize("given", [{}, {"mask": RAGGED["mask"]}, RAGGED], ids=["plain", "padded", "packed"])
def test_blocks_hold_the_real_tokens_of_one_document(probing, size, given, device):
    mask = given.get("mask", torch.ones(3, LENGTH, dtype=torch.bool))
    own, first = numbered(size, mask, given.get("documents", torch.zeros(3, LENGTH)))

    def act(query, key, value, context):
        blocks = context.key_blocks(size)
        numbers = torch.arange(blocks.count)
        assert torch.equal(blocks.own[:, 0, :, 0].cpu()[mask], own[mask]) and torch.equal(blocks.of_keys.cpu(), own)
        assert 0 <= blocks.own.min() <= blocks.own.max() < blocks.count
        assert torch.equal(blocks.earlier[:, 0].cpu(), (numbers >= first[..., None]) & (numbers < own[..., None]))
        members = (own[:, None, None] == numbers[:, None]).to(key)
        assert_close(blocks.mean(key), members @ key / members.sum(-1, keepdim=True).clamp(min=1))
        return query

    probing(act).to(device)(tokens(3, LENGTH).to(device), **given)


CASES = [
    (8, 4, "", False),
    (8, 2, "positional=t5", True),
    (8, 1, "pattern=local pattern.window=20", False),
    (1, 1, "positional=alibi", True),
    (1, 4, "", False),
    (3, 2, "architecture=encoder_only", False),
]


@pytest.mark.parametrize("backend", ["reference", "flash", "sparse"])
@pytest.mark.parametrize(("size", "choosers", "overrides", "with_rule"), CASES)
def test_a_query_sees_the_visible_keys_of_its_blocks(
    probing, size, choosers, overrides, with_rule, backend, device, monkeypatch
):
    """The choice is random, so it has repeats, -1, later blocks and those of other documents."""
    monkeypatch.setattr("plugformer.components.kernels.tiling.ONE_TILE", 0)
    monkeypatch.setattr("plugformer.components.kernels.tiling._tile_height", lambda request: 32)
    monkeypatch.setattr("plugformer.plugins.sparse.chosen_cpu.SCORES_IN_CACHE", 4096)
    monkeypatch.setattr("plugformer.plugins.sparse.chosen.GATHERED_AT_ONCE", {"cpu": 1 << 13})
    monkeypatch.setattr("plugformer.plugins.sparse.flex.MIN_QUERIES", 64)
    monkeypatch.setattr("plugformer.plugins.sparse.chosen_flex.SMALLEST_BLOCK", 8)
    own = numbered(size, **RAGGED)[0].to(device)
    chosen = torch.randint(-1, int(own.max()) + 1, (3, choosers, LENGTH, 5), device=device)

    def rule(score, query, key):
        return score + query["gain"] * key["shift"]

    def data(query, key):
        return {"query_data": {"gain": query[..., 0]}, "key_data": {"shift": key[..., 1]}}

    def with_lse(out, lse):
        return out + lse.masked_fill(lse.isneginf(), 1)[..., None]

    def act(query, key, value, context):
        more = {"score_mod": rule, **data(query, key)} if with_rule else {}
        blocks = context.key_blocks(size)
        return with_lse(*context.attend(query, key, value, key_blocks=blocks, chosen=chosen, return_lse=True, **more))

    def formula(query, key, value, context):
        scores, key, value = context.scores(query, key), key.repeat_interleave(2, 1), value.repeat_interleave(2, 1)
        scores = scores + query[..., :1] * key[:, :, None, :, 1] * with_rule
        seen = (chosen[..., None] == own[:, None, None, None]).any(3).repeat_interleave(4 // choosers, 1)
        scores = scores.masked_fill(~seen, -math.inf)
        blind = scores.isneginf().all(-1, keepdim=True)
        lse = scores.masked_fill(blind, 0).logsumexp(-1).masked_fill(blind[..., 0], -math.inf)
        return with_lse(plugformer.masked_softmax(scores) @ value, lse)

    results = []
    for each in (act, formula):
        model = probing(each, f"backend={backend}", *overrides.split()).to(device)
        hidden = model(tokens(3, LENGTH).to(device), **RAGGED).hidden
        results.append((hidden, gradients_of(hidden.sin().sum(), model)))
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected, 1e-4)


@pytest.mark.parametrize("size", [1, 8])
def test_dropout_drops_chosen_weights_and_the_backward_pass_drops_the_same(probing, size):
    def act(query, key, value, context):
        blocks, eye = context.key_blocks(size), torch.eye(LENGTH).repeat(1, 2, 1, 1).requires_grad_()
        chosen = (blocks.own - torch.arange(4)).clamp(min=-1)
        weights, kept = (
            context.attend(query / 9, key, eye, key_blocks=blocks, chosen=chosen, dropout=rate) for rate in (0, 0.25)
        )
        assert_close(kept, weights * (kept != 0) / 0.75)
        assert (kept == 0)[weights > 0].float().mean() == pytest.approx(0.25, abs=0.04)
        assert_close(torch.autograd.grad(kept.sum(), eye)[0][..., 0], kept.sum(2).view(1, 2, 2, -1).sum(2))
        return query

    probing(act, "backend=sparse")(tokens(1, LENGTH))


def last_two(query, key, value, context):
    blocks = context.key_blocks(16)
    return context.attend(
        query, key, value, key_blocks=blocks, chosen=(blocks.own - torch.arange(2, device=query.device)).clamp(min=-1)
    )


@torch.no_grad()
def test_the_work_and_the_counted_flops_follow_the_choice(probing):
    model, counted = probing(last_two), []
    for length in (512, 1024):
        with FlopCounterMode(display=False) as counter:
            kernels = model(tokens(1, length)).kernels
        assert list(kernels.values()) == ["sparse: chosen keys, gathered by block"]
        counted.append(counter.get_total_flops() / length)
    assert counted[1] == pytest.approx(counted[0], rel=0.02)
    seen = sum(min(token + 1, 32) for token in range(1024)) / 1024
    dense = costs(small("attention=gqa", "depth=1"), 1024).flops_per_token
    assert costs(model, 1024).flops_per_token == round(dense + 4 * 32 * (seen - 1025 / 2))


@torch.no_grad()
def test_a_decoding_step_reads_only_the_chosen_values(probing):
    model, given = probing(last_two), tokens(1, 200)
    cache = model.new_cache(1, 200)
    model(given[:, :-1], cache=cache)
    cache.layers[0].history["value"][:, :, 1:176] = math.nan
    assert_close(model(given[:, -1:], cache=cache).logits, model(given).logits[:, -1:])


def test_the_first_of_equal_scores_are_taken_whatever_follows(device):
    scores = torch.randint(3, (50, 40), device=device).float()
    expected = [sorted(sorted(range(40), key=lambda place: -row[place])[:7]) for row in scores.tolist()]
    for more in (0, 1000):
        longer = torch.nn.functional.pad(scores, (0, more), value=-math.inf)
        assert top_k(longer, 7).sort().values.tolist() == expected
    assert top_k(longer, 42)[:, 40:].eq(-1).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda blocks: {"chosen": blocks.own}, "both key_blocks"),
        (lambda blocks: {"key_blocks": blocks}, "both key_blocks"),
        (lambda blocks: {"key_blocks": blocks, "chosen": blocks.earlier}, "must be long"),
        (lambda blocks: {"key_blocks": blocks, "chosen": blocks.own.expand(-1, 3, -1, -1)}, "the 2 key heads or 1"),
        (lambda blocks: {"key_blocks": blocks, "chosen": blocks.own + 1}, "It gives 3; use 0 to 2"),
        (lambda blocks: {"key_blocks": blocks, "chosen": blocks.own - 2}, "It gives -2"),
        (lambda blocks: blocks.mean(torch.ones(1, 1, 3, 1)), "Get it from context.recall"),
        (lambda blocks: blocks.best(1, lambda own: own, blocks.own), r"and not \[1, heads, 10, 3\]"),
    ],
)
def test_a_wrong_choice_is_refused(probing, options, message):
    model = probing(lambda q, k, v, context: context.attend(q, k, v, **options(context.key_blocks(4))))
    with pytest.raises(plugformer.PluginError, match=message):
        model(tokens(1, 10))


@torch.no_grad()
def test_a_cache_that_drops_keys_is_refused_until_it_keeps_them(probing):
    model, given = probing(last_two, "pattern=local", "pattern.window=20"), tokens(1, 60)
    with pytest.raises(plugformer.ConfigError, match="keeps_all_keys"):
        model(given, cache=model.new_cache(1, 60))
    model.decoder.layers[0].attention.keeps_all_keys = True
    cache = model.new_cache(1, 60)
    assert_close(torch.cat([model(part, cache=cache).logits for part in given.split(25, 1)], 1), model(given).logits)


class LastTwo(plugformer.SoftmaxAttention):
    def mix_values(self, query, key, value, context):
        return last_two(query, key, value, context)


@torch.no_grad()
def test_a_window_keeps_all_keys_only_where_the_code_asks_for_blocks(probing):
    plugformer.register("attention", "last_two", LastTwo)
    window, given = ("pattern=local", "pattern.window=20"), tokens(1, 60)
    model = small("attention=last_two", "depth=1", *window)
    cache = model.new_cache(1, 60)
    assert_close(torch.cat([model(part, cache=cache).logits for part in given.split(25, 1)], 1), model(given).logits)
    assert probing(None, *window).new_cache(1, 60).layouts[0].slots < 60


def test_the_check_takes_runs_and_cross_attention_as_refused(registry):
    plugformer.register("attention", "last_two", LastTwo)
    found = [str(check) for check in checks("attention=last_two")]
    assert found and not [name for name in found if "bidirectional" in name or "cross_attention" in name]


def test_the_check_suggests_ties_when_a_choice_differs_in_the_cache(registry):
    class Unsteady(plugformer.SoftmaxAttention):
        def mix_values(self, query, key, value, context):
            blocks = context.key_blocks(1)
            chosen = blocks.own.masked_fill(blocks.own == blocks.count - 1, 0)
            return context.attend(query, key, value, key_blocks=blocks, chosen=chosen)

    plugformer.register("attention", "unsteady", Unsteady)
    cached = next(check for check in composition_checks("attention=unsteady") if check.law.name == "cache")
    with pytest.raises(AssertionError, match="its choice of keys has ties"):
        cached()


def test_flops_follow_a_choice_that_names_no_device(probing):
    def on_the_cpu(query, key, value, context):
        blocks = context.key_blocks(16)
        chosen = (blocks.own - torch.arange(2)).clamp(min=-1)
        return context.attend(query, key, value, key_blocks=blocks, chosen=chosen)

    assert costs(probing(on_the_cpu), 1024).flops_per_token == costs(probing(last_two), 1024).flops_per_token


@pytest.mark.parametrize("length", [48, 512])
@pytest.mark.parametrize("options", ["moba attention.block_size=16 attention.blocks=2", "dsa attention.tokens=16"])
def test_describe_names_the_kernel_that_runs_at_its_length(cli, options, length):
    overrides = [*f"attention={options}".split(), "dim=32", "heads=4", "depth=1"]
    (kernel,) = plugformer.build(*overrides).train()(tokens(1, length)).kernels.values()
    assert kernel in cli("describe", *overrides, "device=cpu", "--length", str(length)).out


def test_bidirectional_runs_are_refused(probing):
    with pytest.raises(plugformer.ConfigError, match="might miss the rest"):
        probing(last_two)(tokens(1, 40), bidirectional=torch.ones(1, 40, dtype=torch.long))


def test_far_higher_scores_in_a_later_tile_rescale_the_earlier_sums(probing, monkeypatch):
    monkeypatch.setattr("plugformer.plugins.sparse.chosen_cpu.SCORES_IN_CACHE", 4096)

    def act(query, key, value, context):
        return last_two(40 * query, key, value, context)

    hidden = [probing(act, f"backend={name}").double()(tokens(2, 200)).hidden for name in ("sparse", "reference")]
    assert_close(*hidden, 1e-9)


def test_an_older_backend_is_handed_no_choice(probing):
    class Older(plugformer.Backend):
        opts_in = frozenset({"score_mod", "return_lse"})

        def preference(self, request):
            return 100

        def plan(self, request):
            raise AssertionError("it would attend to every key")

    plugformer.register("backend", "older", Older)
    assert probing(last_two)(tokens(1, 10)).logits.isfinite().all()
    with pytest.raises(plugformer.BackendError, match="does not list chosen"):
        probing(last_two, "backend=older")(tokens(1, 10))
