"""The example package's parts against their formulas. The installation tests run them through the kit."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import plugformer
from plugformer.analysis.costs import costs
from plugformer.registry.discovery import load_file
from support import assert_close, small, tokens

pytestmark = pytest.mark.filterwarnings("ignore:feedforward=moe means the one from")


@pytest.fixture(autouse=True)
def extras(registry, monkeypatch):
    source = Path(__file__).parents[2] / "examples/plugformer-extras/src"
    monkeypatch.syspath_prepend(source)
    load_file(source / "plugformer_extras/__init__.py")


@pytest.mark.parametrize("architecture", ["decoder_only", "encoder_only"])
def test_linear_attention_equals_its_quadratic_form_across_chunks_and_documents(architecture):
    model, seen, documents = small("attention=linear", f"architecture={architecture}"), [], torch.arange(200) // 150
    layer = model.stacks[0].layers[0].attention
    layer.register_forward_hook(lambda _, inputs, out: seen.extend([inputs[0], out]))
    model(tokens(1, 200), documents=documents)
    query, key, value = (plugformer.split_heads(f(seen[0]), 4) for f in (layer.query, layer.key, layer.value))
    weights = (F.elu(query) + 1) @ (F.elu(key) + 1).mT * (documents[:, None] == documents)
    weights = weights.tril() if model.causal else weights
    assert_close(seen[1], layer.out(plugformer.merge_heads(weights / weights.sum(-1, keepdim=True) @ value)))


def test_the_balance_loss_reaches_the_output_and_ignores_padding():
    model, x = small("feedforward=moe", "feedforward.balance=0.5"), tokens(1, 12)
    assert_close(model(x, torch.arange(12) < 8).aux_loss, model(x[:, :8]).aux_loss)
    for layer in model.decoder.layers:
        torch.nn.init.zeros_(layer.feedforward.router.weight)
    assert_close(model(x).aux_loss, 2 * 0.5)  # uniform probabilities make each layer's loss `balance`


def test_idle_experts_cost_parameters_but_no_flops():
    few, many = (costs(small("feedforward=moe", f"feedforward.experts={n}"), 8) for n in (2, 8))
    assert many.parameters - few.parameters == 2 * 6 * (32 + 3 * 32 * 64)
    assert many.flops_per_token - few.flops_per_token == 2 * 6 * 2 * 32


def test_its_experts_keep_their_name_their_weights_and_their_results():
    """The figures are those of the first release, in which `moe` was the example's alone."""
    with pytest.warns(plugformer.PluginWarning, match="The bundled one is feedforward=plugformer:moe"):
        model = plugformer.build("model=extras_moe", "dim=32", "depth=2", "vocab_size=50")
    out = model(torch.arange(24).view(2, 12))
    assert "decoder.layers.1.feedforward.experts.7.inputs.1.weight" in model.state_dict()
    assert_close(out.logits[1, -1, :3], [-0.0867007, 1.6783739, -0.8881676])
    assert_close(out.aux_loss, 0.01131482)


def test_min_p_draws_only_from_tokens_near_the_likeliest():
    model = small()
    probabilities = model(torch.tensor([[3]])).logits[0, 0].softmax(0)
    results = model.generate([[3]] * 500, 1, decoding=plugformer.component("decoding", "min_p", p=0.2), seed=0)
    assert {r.tokens[0] for r in results} == set(
        (probabilities >= 0.2 * probabilities.max()).nonzero().flatten().tolist()
    )
