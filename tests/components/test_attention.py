"""Small inputs with known answers, and the attention types against independent implementations."""

import pytest
import torch
from torch import nn

import plugformer
from plugformer import component
from support import assert_close, small, tokens
from support.attention import BACKENDS, attend, averages

every_backend = pytest.mark.parametrize("backend", BACKENDS)


@every_backend
def test_cached_queries_align_with_the_last_keys(backend, device):
    assert_close(averages(backend, [1, 2, 3], 1, device), [2.0])
    assert_close(averages(backend, [1, 2, 3], 2, device), [1.5, 2.0])


@every_backend
def test_a_window_counts_the_query_itself(backend, device):
    assert_close(averages(backend, range(5), device=device, pattern=component("pattern", "local", window=2))[-1], 3.5)


@every_backend
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(
    ("name", "options", "marks", "seen"),
    [
        ("local", {"window": 3}, None, [4, 5, 6, 7, 8]),
        ("dilated", {"window": 3, "dilation": 2}, None, [2, 4, 6, 8, 10]),
        ("longformer", {"window": 2, "global_tokens": 2}, None, [0, 1, 5, 6, 7]),
        ("longformer", {"window": 2, "global_tokens": 2}, [3, 11], [3, 5, 6, 7, 11]),
        ("longformer", {"window": 1}, [6], list(range(13))),
    ],
)
def test_what_query_six_sees(backend, causal, name, options, marks, seen, device):
    marked = {} if marks is None else {"marks": torch.isin(torch.arange(13), torch.tensor(marks))}
    pattern = component("pattern", name, **options)
    weights = averages(backend, torch.eye(13), device=device, causal=causal, pattern=pattern, **marked)[6]
    assert weights.nonzero().flatten().tolist() == [key for key in seen if key <= 6 or not causal]


@every_backend
@pytest.mark.parametrize("length", [3, 300])
def test_a_query_with_no_visible_key_gives_zeros_and_finite_gradients(backend, length, device):
    class Earlier(plugformer.Pattern):
        def allows(self, query, key):
            return key < query

    for described in ({"mask": torch.arange(length) > 0}, {"pattern": Earlier()}):
        inputs = torch.randn(3, 1, 2, length, 8, device=device, requires_grad=True)
        out = attend(backend, *inputs, **described)
        out.sum().backward()
        assert not out[:, :, 0].any()
        assert out[:, :, 1:].all()
        assert inputs.grad.isfinite().all()


@every_backend
@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float32])
def test_masks_of_any_type_mean_the_same(backend, dtype, device):
    mask = torch.tensor([1, 1, 0], dtype=dtype)
    assert_close(averages(backend, torch.eye(3), device=device, causal=False, mask=mask)[0], [0.5, 0.5, 0])


@every_backend
def test_alibi_with_a_cache(backend, device):
    value = torch.eye(3, device=device).expand(1, 8, 3, 3)
    out = attend(backend, value[:, :, :1] * 0, value * 0, value, positional=component("positional", "alibi", heads=8))
    assert out[0, 0, 0].tolist() == pytest.approx([0.1863, 0.3072, 0.5065], abs=5e-5)


@every_backend
@pytest.mark.parametrize("queries", [1, 300])
def test_consecutive_query_heads_share_a_key_head(backend, queries, device):
    value = torch.arange(2.0, device=device).view(1, 2, 1, 1).repeat(1, 1, 300, 8)
    out = attend(backend, torch.randn(1, 4, queries, 8, device=device), torch.randn_like(value), value)
    assert_close(out[0, :, -1, 0], [0, 0, 1, 1])


@every_backend
def test_attention_dropout_acts_only_in_training(backend, device):
    model, x = small("attention.dropout=0.5", f"backend={backend}").to(device), tokens(2, 9).to(device)
    assert torch.equal(model(x).logits, model(x).logits)
    model.train()
    assert not torch.allclose(model(x).logits, model(x).logits)


def test_weights_come_from_the_reference_backend_and_others_say_so():
    out = small("architecture=encoder_decoder")(tokens(2, 5), source=tokens(2, 7), attention_weights=True)
    assert set(out.kernels.values()) == {"reference"}
    assert out.attention_weights["decoder.layers.1.cross_attention"].shape == (2, 4, 5, 7)
    weights = out.attention_weights["decoder.layers.0.attention"]
    assert_close(weights.sum(-1), torch.ones(2, 4, 5))
    assert not weights.triu(1).any()
    with pytest.raises(plugformer.BackendError, match=r"backend=flash cannot serve .* backend=reference"):
        small("backend=flash")(tokens(1, 3), attention_weights=True)


def mixed_by(model, x):
    """The first layer's attention, and its input and output in a real pass."""
    attention, seen = model.stacks[0].layers[0].attention, []
    attention.register_forward_hook(lambda module, inputs, output: seen.extend([inputs[0], output]))
    model(x)
    return attention, *seen


@pytest.mark.parametrize("name", ["single_head", "mha", "mqa", "gqa"])
def test_softmax_attention_with_every_option_equals_its_formula(name):
    options = ["attention.head_dim=6", "attention.scale=0.3", "attention.qk_norm=true", "attention.bias=true"]
    layer, x, out = mixed_by(small(f"attention={name}", "positional=none", *options), tokens(1, 7))
    heads, groups = {"single_head": (1, 1), "mha": (4, 4), "mqa": (4, 1), "gqa": (4, 2)}[name]
    query, key, value = (part(x[0]).view(7, -1, 6) for part in (layer.query, layer.key, layer.value))
    assert (query.shape[1], key.shape[1]) == (heads, groups)
    columns = []
    for head in range(heads):
        group = head * groups // heads
        scores = 0.3 * layer.query_norm(query[:, head]) @ layer.key_norm(key[:, group]).T
        columns.append(torch.stack([scores[i, : i + 1].softmax(0) @ value[: i + 1, group] for i in range(7)]))
    assert_close(out[0], layer.out(torch.cat(columns, 1)))


def test_latent_attention_equals_its_formula():
    layer, x, out = mixed_by(small("attention=mla", "attention.latent_dim=10", "attention.rotary_dim=4"), tokens(1, 7))
    rope, order = component("positional", "rope", head_dim=4), torch.arange(7)[None]
    query, compressed = layer.query(x[0]).view(7, 4, 12), layer.compress(x[0])
    latent, shared = layer.latent_norm(compressed[:, :10]), rope.rotate(compressed[None, None, :, 10:], order)[0, 0]
    key, value = layer.expand_key(latent).view(7, 4, 8), layer.expand_value(latent).view(7, 4, 8)
    columns = []
    for head in range(4):
        turned = rope.rotate(query[None, None, :, head, 8:], order)[0, 0]
        scores = (query[:, head, :8] @ key[:, head].T + turned @ shared.T) / 12**0.5
        columns.append(torch.stack([scores[i, : i + 1].softmax(0) @ value[: i + 1, head] for i in range(7)]))
    assert_close(out[0], layer.out(torch.cat(columns, 1)))


@pytest.mark.parametrize("architecture", ["decoder_only", "encoder_only"])
@pytest.mark.parametrize(("name", "peer"), [("rnn", nn.RNN), ("lstm", nn.LSTM)])
def test_recurrent_layers_equal_pytorchs(architecture, name, peer):
    layer, x, out = mixed_by(small(f"attention={name}", f"architecture={architecture}"), tokens(2, 6))
    theirs = peer(32, 32, batch_first=True, bidirectional=layer.backwards is not None)
    weights = {}
    for suffix, ours in (("l0", layer.forwards), ("l0_reverse", layer.backwards)):
        if ours is not None:
            weights |= {f"weight_ih_{suffix}": ours.input.weight, f"weight_hh_{suffix}": ours.recurrent.weight}
            weights |= {f"bias_ih_{suffix}": ours.input.bias, f"bias_hh_{suffix}": 0 * ours.input.bias}
    theirs.load_state_dict(weights)
    assert_close(out, layer.out(theirs(x)[0]))
