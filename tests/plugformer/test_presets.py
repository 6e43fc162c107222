import json

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import plugformer
from plugformer.analysis.costs import costs
from support import SMALL, tokens

COUNTS = {
    "gpt2": 124_439_808,
    "gpt3": 174_604_259_328,
    "llama": 6_738_415_616,
    "palm": 540_356_474_880,
    "mistral": 7_241_732_096,
    "gpt_neox": 20_554_567_680,
    "t5": 60_506_624,
    "bert": 109_514_298,
    "bart": 139_420_416 - 2 * 2 * 768,  # the released tables have two position rows each that are never read
    "transformer": 37_000 * 512 + 18 * 4 * 513 * 512 + 12 * (513 * 2048 + 2049 * 512) + 30 * 2 * 512,
}


@pytest.mark.parametrize("preset", COUNTS)
def test_parameter_counts(cli, preset):
    assert json.loads(cli("describe", f"model={preset}", "--json").out)["parameters"] == COUNTS[preset]


def test_presets_scale():
    attention = plugformer.build(*SMALL, "model=mistral").decoder.layers[0].attention
    assert attention.heads.key_value == 1


@pytest.mark.parametrize(
    "overrides", [["model=bert"], ["architecture=encoder_only", "attention=mla"], ["attention=lstm"]]
)
def test_flops_equal_pytorchs_count(overrides):
    model = plugformer.build(*SMALL, "backend=reference", *overrides)
    with FlopCounterMode(display=False) as counter:
        model(tokens(1, 16))
    assert costs(model, 16).flops_per_token * 16 == counter.get_total_flops()


def test_a_window_counts_only_the_keys_that_it_sees():
    full, local = (costs(plugformer.build(*SMALL, *o), 8) for o in ([], ["pattern=local", "pattern.window=2"]))
    assert full.flops_per_token - local.flops_per_token == 2 * 4 * 32 * (36 - 15) / 8


@torch.no_grad()
@pytest.mark.parametrize("overrides", [["model=t5"], ["model=mistral", "pattern.window=5", "layers.0.attention=lstm"]])
def test_cache_bytes_equal_a_real_caches(overrides):
    model, x = plugformer.build(*SMALL, *overrides), tokens(1, 16)
    cache = model.new_cache(1, 16)
    model(x, cache=cache, **({"source": x} if model.reads_source else {}))
    assert costs(model, 16).cache_bytes == cache.nbytes
