import copy

import pytest
import torch

import plugformer
from support import assert_close, small, tokens

LOCAL = ("pattern=local", "pattern.window=4")


@pytest.mark.parametrize(
    ("overrides", "numbers_per_layer_and_row"),
    [
        ((), 2 * 32 * 1000),
        (("attention=mqa",), 2 * 8 * 1000),
        (("attention=mla", "attention.latent_dim=6", "attention.rotary_dim=2"), 8 * 1000),
        (("attention=lstm",), 2 * 32),
        (LOCAL, 2 * 32 * 4),
        (("pattern=dilated", "pattern.window=4", "pattern.dilation=3"), 2 * 32 * 10),
        (("pattern=longformer", "pattern.window=4", "pattern.global_tokens=2"), 2 * 32 * 6),
        ((*LOCAL, "layers.1.pattern=full"), 32 * 1004),
    ],
)
def test_the_cache_holds_what_the_layer_can_see(overrides, numbers_per_layer_and_row):
    assert small(*overrides).new_cache(3, 1000).nbytes == 2 * 3 * 4 * numbers_per_layer_and_row


@torch.no_grad()
@pytest.mark.parametrize("backend", ["reference", "flash", "sparse"])
@pytest.mark.parametrize("pattern", ["local", "dilated", "longformer"])
def test_a_ring_keeps_its_size_and_its_answers_through_many_wraps(pattern, backend, device):
    model = small(f"pattern={pattern}", "pattern.window=4", "positional=alibi", f"backend={backend}").to(device)
    x, mask = tokens(2, 400).to(device), torch.rand(2, 400, device=device) > 0.2
    cache, sizes = model.new_cache(2, 16), [3, *[1] * 20, 9, 2, 300, *[1] * 20, 46]
    size, places = cache.nbytes, [t.data_ptr() for t in cache.layers[0].history.values()]
    chunks = [
        model(part, real, cache=cache).logits
        for part, real in zip(x.split(sizes, 1), mask.split(sizes, 1), strict=True)
    ]
    assert_close(torch.cat(chunks, 1)[mask], model(x, mask).logits[mask])
    cache.reorder([1, 1])
    assert (cache.nbytes, [t.data_ptr() for t in cache.layers[0].history.values()]) == (size, places)


@pytest.mark.parametrize("backend", ["reference", "flash", "sparse"])
@pytest.mark.parametrize("overrides", [("positional=alibi",), ("positional=t5", *LOCAL), ("attention=lstm",)])
@pytest.mark.parametrize("length", [127, 128, 129])
def test_gradients_flow_through_a_cached_step_at_tile_edges(length, overrides, backend):
    ours, reference = (small(*overrides, f"backend={name}").double() for name in (backend, "reference"))
    x, cache = tokens(1, length + 1), ours.new_cache(1, length + 1)
    actual = torch.cat([ours(x[:, :length], cache=cache).logits, ours(x[:, length:], cache=cache).logits], 1)
    expected = reference(x).logits
    assert_close(actual, expected)
    for logits in (actual, expected):
        logits[:, -2:].square().sum().backward()
    assert_close(*(torch.cat([p.grad.flatten() for p in model.parameters()]) for model in (ours, reference)))


@torch.no_grad()
def test_the_source_is_encoded_and_projected_once():
    model, calls = small("architecture=encoder_decoder"), []
    for module in (model.encoder, model.decoder.layers[0].cross_attention.key):
        module.register_forward_hook(lambda module, *_: calls.append(module))
    cache, source = model.new_cache(2, 8), tokens(2, 5)
    model(tokens(2, 2), source=source, cache=cache)
    model(tokens(2, 1), source=source, cache=cache)
    model(tokens(2, 1), cache=cache)
    assert len(calls) == 2
    with pytest.raises(plugformer.InputError, match="already holds another source"):
        model(tokens(2, 1), source=tokens(2, 5, seed=1), cache=cache)


@torch.no_grad()
def test_a_refused_chunk_leaves_the_cache_as_it_was():
    model, x = small(), tokens(2, 8)
    cache = model.new_cache(2, 8)
    model(x[:, :6], cache=cache)
    for chunk, more, message in [
        (tokens(2, 3), {}, "max_length=8 and holds 6 tokens.*max_length=9"),
        (tokens(3, 1), {}, "batch_size=2"),
        (x[:, 6:], {"mask": torch.ones(2, 8)}, "covers the new chunk alone"),
        (x[:, 6:], {"documents": torch.ones(2, 2).long()}, "first chunk"),
    ]:
        with pytest.raises(plugformer.InputError, match=message):
            model(chunk, cache=cache, **more)
    with pytest.raises(plugformer.InputError, match="row numbers from 0 to 1"):
        cache.reorder([0, -1])
    with pytest.raises(plugformer.InputError, match="another model"):
        small("seed=1")(x[:, 6:], cache=cache)
    assert_close(model(x[:, 6:], cache=cache).logits, model(x).logits[:, 6:])


@torch.no_grad()
def test_a_copied_cache_branches_off():
    model, x = small(*LOCAL), tokens(1, 8)
    cache = model.new_cache(1, 9)
    model(x[:, :6], cache=cache)
    branch = copy.deepcopy(cache)
    model(tokens(1, 3, seed=1), cache=cache)
    assert_close(model(x[:, 6:], cache=branch).logits, model(x).logits[:, 6:])


def test_an_encoder_has_no_cache():
    with pytest.raises(plugformer.ConfigError, match="needs a causal model"):
        small("architecture=encoder_only").new_cache(1, 8)


@torch.no_grad()
@pytest.mark.parametrize("overrides", [(), LOCAL])
@pytest.mark.parametrize(
    "dtype", [torch.int8, torch.bool, torch.int64, torch.uint16, torch.float8_e4m3fn, torch.float16, torch.float64]
)
def test_a_history_keeps_its_type(registry, dtype, overrides):
    class Quantised(plugformer.SoftmaxAttention):
        graph_safe = True

        def keys_and_values(self, x, context):
            def project(x):
                return {name: (4 * t.abs()).round().to(dtype) for name, t in self.project(x, context).items()}

            seen = context.recall(x, project)
            assert {tensor.dtype for tensor in seen.values()} == {dtype}
            return {name: tensor.to(x.dtype) / 4 for name, tensor in seen.items()}

    plugformer.register("attention", "quantised", Quantised)
    model, x = small("attention=quantised", *overrides), tokens(2, 12)
    cache, usual = model.new_cache(2, 12), small(*overrides).new_cache(2, 12)
    first = model(x[:, :7], cache=cache).logits
    cache.reorder([1, 0])
    rest = torch.cat([model(chunk, cache=cache).logits for chunk in x.flip(0)[:, 7:].split([1, 4], 1)], 1)
    assert_close(torch.cat([first, rest.flip(0)], 1), model(x).logits)
    assert cache.nbytes == usual.nbytes // 4 * dtype.itemsize


@torch.no_grad()
def test_a_state_of_whole_numbers_is_not_rounded(registry):
    class Hashes(plugformer.Attention):
        uses = frozenset()

        def state(self):
            return {"total": (1,)}

        def forward(self, x, context):
            totals = context.load()["total"].long() + (context.tokens + 2**40).cumsum(1)
            context.store(total=totals[:, -1:])
            return x * (totals % 7)[..., None]

    plugformer.register("attention", "hashes", Hashes)
    model, x = small("attention=hashes", "positional=none"), tokens(2, 6)
    cache = model.new_cache(2, 6)
    assert_close(torch.cat([model(chunk, cache=cache).logits for chunk in x.split(2, 1)], 1), model(x).logits)
