"""FP8 and MXFP4 checkpoints, against transformers' own conversion and against the formula."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import plugformer
from support import assert_close
from support.peers import both, edit, inputs, rewrite, tiny

FP8 = torch.float8_e4m3fn
UP = "model.layers.0.mlp.up_proj.weight"


def to_fp8(folder, block, scale_type=torch.float32, suffix="_scale_inv", **settings):
    """Quantises the projections, and returns all tensors as they should load. `block` None is the whole matrix."""
    stored = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    expected = dict(stored)
    for name in [name for name, t in stored.items() if "proj" in name and "o_proj" not in name and t.ndim > 1]:
        weight = stored[name]
        height, width = block or weight.shape[-2:]
        rows, columns = torch.arange(weight.shape[-2]) // height, torch.arange(weight.shape[-1]) // width
        grid = (*weight.shape[:-2], rows[-1] + 1, columns[-1] + 1)
        scales = 2.0 ** -torch.randint(4, 8, grid) * (1 + torch.rand(grid) if scale_type.itemsize > 1 else 1)
        if scale_type == torch.uint8:
            kept = (scales.log2() + 127).to(torch.uint8)
        else:
            scales = (kept := scales.to(scale_type)).float()
        each = scales[..., rows[:, None], columns]
        stored[name], stored[name + suffix] = (weight / each).to(FP8), kept if block else kept.squeeze((-2, -1))
        expected[name] = stored[name].float() * each
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    edit(folder / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": block, **settings})
    return expected


def to_mxfp4(folder):
    """Replaces gpt-oss's experts by random blocks."""

    def pack(stored):
        for name in [name for name in stored if name.endswith(("gate_up_proj", "down_proj"))]:
            experts, columns, rows = stored.pop(name).shape
            stored[f"{name}_blocks"] = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
            stored[f"{name}_scales"] = torch.randint(120, 126, (experts, rows, columns // 32), dtype=torch.uint8)
        return stored

    rewrite(folder, pack)
    edit(folder / "config.json", quantization_config={"quant_method": "mxfp4"})


def assert_same_weights(ours, folder):
    plain = plugformer.load(folder).state_dict()
    assert [name for name, tensor in ours.state_dict().items() if not torch.equal(tensor, plain[name])] == []


def assert_as_transformers_converts(folder, settings):
    """And the export is an ordinary checkpoint of those weights."""
    auto = transformers.AutoModelForCausalLM
    theirs = auto.from_pretrained(folder, quantization_config=settings, dtype=torch.float32)
    ours = plugformer.load(folder)
    plugformer.export(ours, folder / "export")
    assert "quantization_config" not in json.loads((folder / "export/config.json").read_text())
    exported, expected = auto.from_pretrained(folder / "export").state_dict(), theirs.state_dict()
    assert exported.keys() == expected.keys()
    assert [name for name in expected if not torch.equal(exported[name], expected[name])] == []
    theirs.set_experts_implementation("eager")
    assert_close(*both(ours, theirs, inputs(theirs.config)), 1e-4)


@pytest.mark.parametrize(
    ("architecture", "block", "scale_type"),
    [
        ("Qwen3ForCausalLM", [8, 4], torch.float32),
        ("Qwen3ForCausalLM", [8, 4], torch.float8_e8m0fnu),
        ("Qwen3ForCausalLM", [1, 8], torch.uint8),
        ("Qwen3ForCausalLM", None, torch.float32),
        ("Phi3ForCausalLM", [8, 8], torch.bfloat16),
        ("Qwen3MoeForCausalLM", [4, 4], torch.float32),
        ("DeepseekV3ForCausalLM", [2, 2], torch.float32),
    ],
)
def test_fp8_equals_transformers_conversion(architecture, block, scale_type, tmp_path, caplog):
    tiny(architecture, tmp_path)
    to_fp8(tmp_path, block, scale_type, scale_fmt="float" if scale_type.itemsize > 1 else "ue8m0")
    count = sum(tensor.dtype == FP8 for tensor in load_file(tmp_path / "model.safetensors").values())
    assert_as_transformers_converts(tmp_path, transformers.FineGrainedFP8Config(dequantize=True))
    assert f"{count} tensors were dequantised from FP8" in caplog.text


def test_a_run_trains_on_dequantised_weights_and_says_so_once(cli, tmp_path, caplog):
    for name in ("plain", "fp8"):
        tiny("LlamaForCausalLM", name)
    save_file(to_fp8(tmp_path / "fp8", [8, 8]), "plain/model.safetensors")
    for name in ("plain", "fp8"):
        cli("train", f"pretrained={name}", "task=copy", "train.steps=1", "train.batch_size=2", f"out=runs/{name}")
    assert caplog.text.count("dequantised") == 1
    assert_same_weights(plugformer.load("runs/fp8"), "runs/plain")


def test_mxfp4_equals_transformers_conversion(tmp_path, caplog):
    tiny("GptOssForCausalLM", tmp_path, hidden_size=64, intermediate_size=32)  # gate_up_proj is square
    to_mxfp4(tmp_path)
    assert_as_transformers_converts(tmp_path, transformers.Mxfp4Config(dequantize=True))
    assert "4 tensors were dequantised from MXFP4" in caplog.text


@pytest.mark.parametrize(
    ("architecture", "block", "suffix", "stacked"),
    [
        ("DeepseekV3ForCausalLM", [9, 20], "_scale_inv", False),  # two even blocks would also cover 32 columns
        ("Qwen3NextForCausalLM", [7, 5], "_scale_inv", True),
        ("Qwen3MoeForCausalLM", None, "_scale_inv", True),
        ("LlamaForCausalLM", None, "_scale", False),
    ],
)
def test_fp8_by_its_formula_with_the_scales_in_another_shard(architecture, block, suffix, stacked, tmp_path):
    """transformers' conversion does not take partial blocks, though DeepSeek-V3 was published with them."""
    for name in ("plain", "fp8"):
        tiny(architecture, tmp_path / name).save_pretrained(tmp_path / name, save_original_format=not stacked)
    save_file(to_fp8(tmp_path / "fp8", block, suffix=suffix), tmp_path / "plain/model.safetensors")
    stored = load_file(tmp_path / "fp8/model.safetensors")
    stored |= {f"model.layers.0.self_attn.q_proj.{name}_scale": torch.ones(()) for name in ("activation", "input")}
    files = {name: "scales.safetensors" if "_scale" in name else "values.safetensors" for name in stored}
    for file in set(files.values()):
        save_file({name: stored[name] for name in stored if files[name] == file}, tmp_path / "fp8" / file)
    edit(tmp_path / "fp8/model.safetensors.index.json", weight_map=files)
    (tmp_path / "fp8/model.safetensors").unlink()
    assert_same_weights(plugformer.load(tmp_path / "fp8"), tmp_path / "plain")


@pytest.mark.parametrize(("architecture", "method"), [("Qwen3ForCausalLM", "fp8"), ("GptOssForCausalLM", "mxfp4")])
def test_plain_weights_under_a_stale_config_load_as_they_are(architecture, method, tmp_path, caplog):
    theirs = tiny(architecture, tmp_path)
    edit(tmp_path / "config.json", quantization_config={"quant_method": method})
    assert_close(*both(plugformer.load(tmp_path), theirs, inputs(theirs.config)), 1e-4)
    assert "dequantised" not in caplog.text


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({f"{UP}_scale_inv": None}, "has no scales"),
        ({f"{UP}_scale_inv": torch.ones(2, 2)}, r"scales do not cover with weight_block_size=\[8, 8\]"),
        ({f"{UP}_scale_inv": torch.ones(5, 4, dtype=torch.int32)}, "not finite floats"),
        ({f"{UP}_scale_inv": torch.full((5, 4), 255, dtype=torch.uint8)}, "not finite floats"),
        ({f"{UP}_scale_2": torch.ones(())}, f"left over: {UP}_scale_2"),
        ({f"{UP}_scale": torch.ones(())}, f"left over: {UP}_scale"),
        ({UP: torch.ones(40, 32)}, "not an FP8 matrix"),
        ({UP: torch.ones(40, 16, dtype=torch.int8)}, "not an FP8 matrix"),
    ],
)
def test_fp8_that_is_not_understood_is_refused(changes, reason, tmp_path):
    tiny("LlamaForCausalLM", tmp_path)
    to_fp8(tmp_path, [8, 8])
    rewrite(tmp_path, lambda stored: {name: t for name, t in (stored | changes).items() if t is not None})
    with pytest.raises(plugformer.CheckpointError, match=reason):
        plugformer.load(tmp_path)


def test_fp8_without_its_config_is_refused_with_or_without_scales(tmp_path):
    tiny("LlamaForCausalLM", tmp_path)
    to_fp8(tmp_path, [8, 8])
    edit(tmp_path / "config.json", quantization_config=None)
    with pytest.raises(plugformer.CheckpointError, match=r"left over: .*scale_inv.*quantization_config"):
        plugformer.load(tmp_path)
    rewrite(tmp_path, lambda stored: {name: tensor for name, tensor in stored.items() if "scale" not in name})
    with pytest.raises(plugformer.CheckpointError, match="has no scales"):
        plugformer.load(tmp_path)


@pytest.mark.parametrize(
    ("scales", "reason"),
    [(None, "left over: .*down_proj_blocks"), (torch.ones(5, 32, 1), "MXFP4 has 16 bytes to a block and one to")],
)
def test_mxfp4_that_is_not_understood_is_refused(scales, reason, tmp_path):
    tiny("GptOssForCausalLM", tmp_path, intermediate_size=32)
    to_mxfp4(tmp_path)
    changes = {"model.layers.1.mlp.experts.down_proj_scales": scales}
    rewrite(tmp_path, lambda stored: {name: t for name, t in (stored | changes).items() if t is not None})
    with pytest.raises(plugformer.CheckpointError, match=reason):
        plugformer.load(tmp_path)


OTHER_METHODS = [
    *(({"quantization_config": {"quant_method": name}}, name) for name in ("gptq", "awq", "compressed-tensors")),
    ({"quantization_config": {"load_in_4bit": True}}, "load_in_4bit"),
    ({"quantization_config": {"quant_method": "fp8", "expert_dtype": "fp4"}}, "experts in fp4"),
    ({"quantization_config": {"quant_method": "fp8", "weight_block_size": [0, 1]}}, "blocks of"),
    ({"quantization": {"group_size": 64, "bits": 4}}, "MLX"),
]


@pytest.mark.parametrize(("settings", "named"), OTHER_METHODS)
def test_other_methods_are_refused_before_any_weights_are_looked_for(settings, named, tmp_path):
    text = {"model_type": "llama"}
    wrapped = (
        {"model_type": "llava", "text_config": text | inner} | outer
        for inner, outer in [(settings, {}), ({}, settings)]
    )
    for config in [{"model_type": "t5"} | settings, *wrapped]:
        (tmp_path / "config.json").write_text(json.dumps(config))
        with pytest.raises(plugformer.CheckpointError, match=f"quantised with .*{named}.* Load the unquantised"):
            plugformer.load(tmp_path)


def test_settings_in_a_file_of_their_own_are_seen(tmp_path):
    edit(tmp_path / "config.json", model_type="llama")
    edit(tmp_path / "hf_quant_config.json", quantization={"quant_algo": "NVFP4"})
    with pytest.raises(plugformer.CheckpointError, match="ModelOpt"):
        plugformer.load(tmp_path)
