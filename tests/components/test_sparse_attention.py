"""`moba`, `nsa` and `dsa` against their formulas, written out for one query at a time."""

import pytest
import torch
import torch.nn.functional as F

from support import assert_close, gradients_of, small, tokens

LENGTH, HEADS, SIZE = 45, 4, 4
PARTS = {
    "moba": f"attention.block_size={SIZE} attention.blocks=3 attention.kv_heads=2",
    "nsa": f"attention.block_size={SIZE} attention.blocks=3 attention.window=6 attention.kv_heads=2",
    "dsa": "attention.tokens=5 attention.index_heads=3 attention.query_latent_dim=12 attention.index_loss=0.5",
}


def built(name, *overrides):
    return small(f"attention={name}", *PARTS[name].split(), *overrides)


def heads_of(x, heads):
    """From [length, heads x width] to [heads, length, width]."""
    return x.unflatten(-1, (heads, -1)).transpose(0, 1)


def rope(x, width=None):
    width = width or x.shape[-1]
    angles = torch.arange(x.shape[-2])[:, None] * 10000.0 ** (-torch.arange(0, width, 2) / width)
    (a, b), cos, sin = x[..., :width].chunk(2, -1), angles.cos().to(x), angles.sin().to(x)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, x[..., width:]], -1)


def weights_of(query, keys):
    return (keys @ query[..., None] / query.shape[-1] ** 0.5).softmax(-2)


def attention(query, keys, values):
    return (weights_of(query, keys) * values).sum(-2)


def best(scores, k):
    return sorted(range(len(scores)), key=lambda place: -scores.tolist()[place])[:k]


def keys_in(blocks, token):
    return [key for key in range(token + 1) if key // SIZE in blocks or key // SIZE == token // SIZE]


def pooled(x, token):
    """The means of the blocks before the token's."""
    return x[..., : token // SIZE * SIZE, :].unflatten(-2, (-1, SIZE)).mean(-2)


def projections(own, x):
    return rope(heads_of(own.query(x), HEADS)), rope(heads_of(own.key(x), 2)), heads_of(own.value(x), 2)


def moba(own, x):
    (q, k, v), out = projections(own, x), []
    for t in range(LENGTH):
        for h in range(HEADS):
            seen = keys_in(best(pooled(k[h // 2], t) @ q[h, t], 2), t)
            out.append(attention(q[h, t], k[h // 2, seen], v[h // 2, seen]))
    return own.out(torch.stack(out).view(LENGTH, -1)), 0


def nsa(own, x):
    (q, k, v), gates, out = projections(own, x), heads_of(own.gates(x), HEADS).sigmoid(), []
    for t in range(LENGTH):
        for g in range(2):
            query, near = q[2 * g : 2 * g + 2, t], slice(max(0, t - 5), t + 1)
            weights = weights_of(query, pooled(k[g], t))
            seen = keys_in(best(weights.sum(0)[:, 0], 2), t)
            branches = [(weights * pooled(v[g], t)).sum(1), *(attention(query, k[g, s], v[g, s]) for s in (seen, near))]
            out.append((gates[2 * g : 2 * g + 2, t, None] * torch.stack(branches, -1)).sum(-1))
    return own.out(torch.stack(out).view(LENGTH, -1)), 0


def dsa(own, x):
    small_query, (latent, shared) = own.query_latent_norm(own.compress_query(x)), own.compress(x).split([8, 4], -1)
    q, latent = heads_of(own.query(small_query), HEADS), own.latent_norm(latent)
    q, v = torch.cat([q[..., :8], rope(q[..., 8:])], -1), heads_of(own.expand_value(latent), HEADS)
    k = torch.cat([heads_of(own.expand_key(latent), HEADS), rope(shared).expand(HEADS, -1, -1)], -1)
    index_q = rope(heads_of(own.index_query(small_query.detach()), 3), 4)
    index_k, w = rope(own.index_norm(own.index_key(x.detach())), 4), own.index_weights(x.detach()) / 3**0.5
    out, loss = [], 0
    for t in range(LENGTH):
        index = w[t] @ F.relu(index_q[:, t] @ index_k[: t + 1].T / 8**0.5)
        seen = best(index, 5)
        out.append(attention(q[:, t], k[:, seen], v[:, seen]))
        p = weights_of(q[:, t], k[:, seen]).mean(0)[:, 0].detach()
        loss = loss + 0.5 * (p * (p.log() - index[seen].log_softmax(0))).sum() / LENGTH
    return own.out(torch.stack(out).view(LENGTH, -1)), loss


@pytest.mark.parametrize("formula", [moba, nsa, dsa])
def test_it_equals_its_formula_in_outputs_and_gradients(formula, device):
    model, passed = built(formula.__name__, "depth=1", "backend=sparse").to(device), []
    own = model.decoder.layers[0].attention
    own.register_forward_hook(lambda _, given, out: passed.extend([given[0], out[0]]))
    aux_loss = model(tokens(1, LENGTH).to(device)).aux_loss
    x, out = passed
    expected, loss = formula(own, x[0])
    assert_close(out, expected)
    totals = out.sin().sum() + (0 if aux_loss is None else 9 * aux_loss), expected.sin().sum() + 9 * loss
    assert_close(*totals)
    gradients = [torch.autograd.grad(total, [x, *own.parameters()], retain_graph=True) for total in totals]
    for actual, wanted in zip(*gradients, strict=True):
        assert_close(actual, wanted, 1e-4)


@torch.no_grad()
@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("name", PARTS)
def test_cached_chunks_of_padded_documents_equal_each_document_alone(name, static, device):
    model, given = built(name, "backend=sparse").to(device), tokens(2, 60).to(device)
    columns = torch.arange(60, device=device)
    mask, documents = torch.stack([columns % 5 != 1, columns > 20]), torch.stack([columns // 33, columns // 50])
    cache = model.new_cache(2, 64, static=static)
    chunks = zip(*(tensor.split([7, 1, 25, 1, 1, 25], 1) for tensor in (given, mask, documents)), strict=True)
    logits = torch.cat([model(ids, real, documents=of, cache=cache).logits for ids, real, of in chunks], 1)
    for row in range(2):
        for document in range(2):
            own = mask[row] & (documents[row] == document)
            assert_close(logits[row, own], model(given[row, own][None]).logits[0], 1e-4)


@pytest.mark.parametrize("name", PARTS)
def test_a_modifier_acts_once_on_its_result(name):
    gated, plain, outputs = built(name, "depth=1", "modifiers.output_gate=true"), built(name, "depth=1"), []
    plain.load_state_dict(gated.state_dict(), strict=False)
    torch.nn.init.zeros_(gated.decoder.layers[0].attention.modifiers["output_gate"].gate.weight)
    for model in (gated, plain):
        model.decoder.layers[0].attention.register_forward_hook(lambda _, given, out: outputs.append(out))
        model(tokens(1, LENGTH))
    assert_close(outputs[0], outputs[1] / 2)


@pytest.mark.slow
@pytest.mark.parametrize("name", PARTS)
def test_it_is_traced_whole_by_the_compiler(name):
    model, given = built(name, "depth=1", "backend=sparse"), tokens(2, LENGTH)
    documents = torch.arange(LENGTH).expand(2, -1) // 30
    results = []
    for run in (model, torch.compile(model, backend="eager", fullgraph=True)):
        out = run(given, documents=documents)
        results.append(gradients_of(out.logits.sin().sum() + (out.aux_loss if name == "dsa" else 0), model))
    assert_close(*results, 1e-4)
