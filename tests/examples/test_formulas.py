"""Each of plugformer-ideas against its paper's formula, written out densely on the model's own weights."""

import math

import pytest
import torch
import torch.nn.functional as F

import plugformer
from support import assert_close, gradients_of, small, tokens

pytestmark = pytest.mark.usefixtures("ideas")

HEADS, WIDTH = 4, 8
LENGTH = 290
"""Too long for one tile, and off the tile grid."""
TOGETHER = ("soft_cap", "sinks", "forgetting", "value_residual")


def heads_of(x):
    """With a copy of each key or value head for every query head."""
    x = x.unflatten(-1, (-1, WIDTH)).transpose(1, 2)
    return x.repeat_interleave(HEADS // x.shape[1], 1)


def rope(x):
    angles = torch.arange(x.shape[2])[:, None].float() * (10000.0 ** (torch.arange(0, WIDTH, 2) / WIDTH)).reciprocal()
    (a, b), cos, sin = x.chunk(2, -1), angles.cos().to(x), angles.sin().to(x)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


class Dense:
    """The default decoder, with the ideas named in `on`."""

    def __init__(self, model, on, window=None):
        self.model, self.on, self.window, self.keys, self.values = model, on, window, [], []

    def attention(self, own, x):
        n, on = x.shape[1], self.on
        distance = (torch.arange(n)[:, None] - torch.arange(n)).to(x.device)
        visible = (distance >= 0) & (distance < (self.window or n))
        q = rope(heads_of(own.query(x)))
        if "kv_sharing" in on and len(self.keys) % 2:
            k, v = self.keys[-1], self.values[-1]
        else:
            k, v = rope(heads_of(own.key(x))), heads_of(own.value(x))
            if "value_residual" in on and self.values:
                a, b = own.modifiers["value_residual"].mix
                v = a * self.values[0] + b * v
        self.keys.append(k)
        self.values.append(v)
        scores = q @ k.mT / math.sqrt(WIDTH)
        if "soft_cap" in on:
            scores = 3 * torch.tanh(scores / 3)
        if "forgetting" in on:  # D[i, j] sums log f[t] over j < t <= i
            log_f = torch.sigmoid(own.modifiers["forgetting"].gate(x)).log().mT
            scores = scores + (log_f[:, :, None] * (distance >= 0)) @ (distance > 0).to(x)
        if "cope" in on:  # p[i, j] sums the gates over j <= t <= i
            p = ((scores.sigmoid() * visible) @ (distance >= 0).to(x)).clamp(max=15)
            shares = (1 - (p[..., None] - torch.arange(16).to(x)).abs()).clamp(min=0)
            scores = scores + torch.einsum("bhijp,pw,bhiw->bhij", shares, own.embeddings.weight, q)
        scores = scores.masked_fill(~visible, -math.inf)
        if "sigmoid" in on:
            weights = torch.sigmoid(scores - math.log(64))
        elif "sinks" in on:
            sinks = own.modifiers["sinks"].logits[:, None, None].expand(len(x), -1, n, 1)
            weights = torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]
        else:
            weights = scores.softmax(-1)
        return own.out((weights @ v).transpose(1, 2).flatten(2))

    def stack(self, stack, x):
        streams = torch.stack([x] * 4, 2)
        for layer in stack.layers:
            attention = lambda h, layer=layer: self.attention(layer.attention, h)  # noqa: E731
            for k, (name, f) in enumerate({"attention": attention, "feedforward": layer.feedforward}.items()):
                norm = layer.norms[name]
                if "deepnorm" in self.on:
                    x = norm((2 * len(stack.layers)) ** 0.25 * x + f(x))
                elif "canon" in self.on:
                    mixed = F.conv1d(F.pad(norm(x).mT, (3, 0)), layer.convs[name].weight, groups=32).mT
                    x = x + f(norm(x) + mixed)
                elif "hyper_connections" in self.on:
                    matrix = layer.connections[k].view(6, 4)
                    out = f(norm(matrix[0] @ streams))
                    streams = matrix[1:5].T @ streams + matrix[5, :, None] * out[:, :, None]
                    x = streams.sum(2)
                else:
                    x = x + f(norm(x))
        return stack.final_norm(x)

    def hidden(self, ids):
        return self.stack(self.model.decoder, self.model.embedding(ids))


CASES = {
    "soft_cap": ["modifiers.soft_cap.cap=3"],
    "sinks": ["modifiers.sinks=true"],
    "forgetting": ["modifiers.forgetting=true"],
    "value_residual": ["modifiers.value_residual=true"],
    "kv_sharing": ["attention=kv_sharing", "attention.kv_heads=2"],
    "sigmoid": ["attention=sigmoid", "attention.kv_heads=2"],
    "cope": ["attention=cope", "attention.positions=16"],
    "canon": ["block=canon"],
    "hyper_connections": ["block=hyper_connections"],
    "deepnorm": ["block=deepnorm"],
}


def assert_as_formula(on, overrides, device, window=None):
    model, x = small("depth=4", *overrides).to(device, torch.float64), tokens(2, LENGTH).to(device)
    actual, expected = model(x).logits, model.head(Dense(model, on, window).hidden(x))
    assert_close(actual, expected, 1e-9)
    assert_close(*(gradients_of(logits.sin().sum(), model) for logits in (actual, expected)), 1e-9)


@pytest.mark.parametrize("name", CASES)
def test_each_equals_its_formula(name, device):
    assert_as_formula([name], CASES[name], device)


@pytest.mark.parametrize("backend", ["reference", "flash", "sparse"])
@pytest.mark.parametrize("attention", ["gqa", "kv_sharing"])
def test_four_modifiers_together_on_grouped_heads_and_a_window(attention, backend, device):
    overrides = [f"attention={attention}", "attention.kv_heads=2", "pattern=local", "pattern.window=40"]
    overrides += [text for name in TOGETHER for text in CASES[name]]
    assert_as_formula([*TOGETHER, attention], [*overrides, f"backend={backend}"], device, window=40)


def test_multi_token_prediction_equals_its_formula(device):
    model, text = small("head=multi_token").to(device, torch.float64), tokens(2, 21).to(device)
    out, head, hidden = model(text[:, :-1], targets=text[:, 1:]), model.head, Dense(model, []).hidden(text[:, :-1])
    joined = torch.cat([head.hidden_norm(hidden[:, :-1]), head.token_norm(model.embedding(text[:, 1:-1]))], -1)
    second = Dense(model, []).stack(head.block, head.join(joined))
    losses = [
        F.cross_entropy(head.output(h).mT, text[:, ahead:], reduction="sum") for ahead, h in ((1, hidden), (2, second))
    ]
    actual, expected = out.loss / 40 + out.aux_loss, (losses[0] + 0.3 * losses[1]) / 40
    assert_close(out.loss, losses[0], 1e-9)
    assert_close(actual, expected, 1e-9)
    assert_close(gradients_of(actual, model), gradients_of(expected, model), 1e-9)


def test_multi_token_prediction_stays_within_a_document_and_skips_padding():
    model, x, y = small("head=multi_token"), tokens(1, 12), tokens(1, 12, seed=1)
    real = torch.tensor([[0, 1, 1, 0, 1, 1, 1, 1, 0, 1, 1, 0]]).bool()
    out = model(x, real, documents=torch.arange(12) // 6, targets=y.masked_fill(~real, plugformer.IGNORED))
    apart = [model(x[:, columns], targets=y[:, columns]) for columns in ([1, 2, 4, 5], [6, 7, 9, 10])]
    assert_close(out.loss, sum(each.loss for each in apart))
    assert_close(out.aux_loss, sum(each.aux_loss for each in apart) / 2)


def test_deepnorm_shrinks_the_first_weights_that_its_paper_names():
    plain, deep = (plugformer.build("depth=2", f"block={name}").decoder.layers[0] for name in ("post_norm", "deepnorm"))
    for name, weight in plain.named_parameters():
        beta = 1 if name.startswith(("attention.query", "attention.key", "norms")) else (8 * 2) ** -0.25
        assert_close(deep.get_parameter(name), beta * weight)


def test_hyper_connections_start_as_a_pre_norm_model():
    plain, hyper = (plugformer.build("norm.eps=1e-12", f"block={name}") for name in ("pre_norm", "hyper_connections"))
    assert_close(hyper(tokens(2, 9)).logits, plain(tokens(2, 9)).logits)
