"""Gemma 4's text model against transformers."""

import pytest
import torch
import transformers

import plugformer
from support import assert_close, tokens
from support.peers import CONFIGS, TWO_ROPES, both, inputs, perturbed, rewrite

SLOW_ROPE = {"rope_type": "proportional", "partial_rotary_factor": 0.4, "rope_theta": 30.0, "factor": 2.0}
CASES = {
    "shared": {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "vocab_size_per_layer_input": 60},
    "key as value": {
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "num_kv_shared_layers": 1,
        "attention_bias": True,
        "hidden_activation": "silu",
        "rope_parameters": TWO_ROPES | {"full_attention": SLOW_ROPE},
    },
    "plain": {"hidden_size_per_layer_input": 0, "tie_word_embeddings": False, "rope_parameters": TWO_ROPES},
}


def gemma4(folder, **settings):
    config = transformers.Gemma4TextConfig(**CONFIGS["gemma4_text"] | settings)
    model = perturbed(transformers.Gemma4ForCausalLM._from_config(config, attn_implementation="eager"))
    for index, layer in enumerate(model.model.layers):
        layer.layer_scalar.fill_(0.6 + 0.2 * index)
    model.save_pretrained(folder)
    return model


@torch.no_grad()
@pytest.mark.parametrize("case", CASES)
def test_matches_transformers_in_full_and_in_chunks_and_exports_back(case, tmp_path):
    theirs, ids = gemma4(tmp_path / "theirs", **CASES[case]), tokens(2, 20).clamp(min=3)
    ours, given = plugformer.load(tmp_path / "theirs"), inputs(theirs.config)
    assert_close(*both(ours, theirs, given), 1e-4)
    cache = ours.new_cache(2, 20)
    chunks = [ours(chunk, cache=cache).logits for chunk in ids.split([3, 1, 11, 1, 4], 1)]
    assert_close(torch.cat(chunks, 1), theirs(ids).logits, 1e-4)

    assert plugformer.export(ours, tmp_path / "exported") == "Gemma4ForCausalLM"
    again, report = transformers.Gemma4ForCausalLM.from_pretrained(tmp_path / "exported", output_loading_info=True)
    assert not report["unexpected_keys"] and not report["missing_keys"]
    torch.testing.assert_close(again.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert_close(*both(ours, again, given), 1e-4)


def test_the_unused_keys_of_a_sharing_layer_are_left_unread(tmp_path):
    theirs = gemma4(tmp_path, **CASES["shared"])
    rewrite(tmp_path, lambda tensors: tensors | {"model.layers.3.self_attn.k_proj.weight": torch.ones(32, 32)})
    assert_close(*both(plugformer.load(tmp_path), theirs, inputs(theirs.config)), 1e-4)


def test_attention_in_both_directions_is_refused(tmp_path):
    gemma4(tmp_path, use_bidirectional_attention="all")
    with pytest.raises(plugformer.CheckpointError, match="use_bidirectional_attention"):
        plugformer.load(tmp_path)
