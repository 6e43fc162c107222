"""Building, trying and writing a model without holding it whole. No ranks are started, since a shard needs none."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import plugformer
from plugformer.blueprint import plan_model
from plugformer.checkpoints.opening import open_pretrained
from plugformer.checkpoints.streaming import streamed
from plugformer.checkpoints.tensor_files import write_tensors
from plugformer.components.weights import tensors_of
from plugformer.composition.config import configure
from plugformer.composition.holding import layer_matrices
from plugformer.registry.discovery import load_file as load_plugin
from plugformer.training import checks
from plugformer.training.building import build
from plugformer.training.devices.hardware import Hardware
from plugformer.training.devices.parallel import Ranks
from plugformer.training.devices.sharding import Shards
from support import first_weights, parts, small, tokens
from support.allocations import PeakBytes
from support.peers import tiny
from support.runs import job

CPU = torch.device("cpu")
MUP = "parametrization=mup parametrization.base_dim=8"
SHARDED = ("task=copy", "devices=4", "parallel=fsdp", "train.length=4")
DEEP = ("dim=64", "depth=16")


@pytest.fixture(autouse=True)
def plugins(registry, workplace):
    load_plugin(Path(first_weights.__file__))
    load_plugin(Path(parts.__file__))


def blueprint_of(*overrides):
    config = configure(overrides)
    return plan_model(config, open_pretrained(config))


def assert_shards_are_rows_of_the_whole(blueprint):
    """Over four ranks, 5 rows are cut as 2, 2, 1 and 0."""
    expected = tensors_of(blueprint.create())
    for rank in (1, 2, 3):
        shards = Shards(Ranks(rank, 4, "fsdp"), CPU)
        model = blueprint.create(holder=shards)
        assert shards.rows.keys() == set().union(*layer_matrices(model).values()) != set()
        assert tensors_of(model).keys() == expected.keys()
        for name, tensor in tensors_of(model).items():
            found, wanted = tensor, expected[name]
            if tensor in shards.rows:
                found, wanted = shards.rows[tensor], [*wanted.chunk(4), *[wanted[:0]] * 3][rank]
            torch.testing.assert_close(found, wanted, rtol=0, atol=0)


@pytest.mark.parametrize(
    "overrides",
    [
        "architecture=encoder_decoder head.tied=true positional=t5",
        "feedforward=moe attention=mamba2 init=xavier",
        f"block=publisher init=orthogonal {MUP}",
        "architecture=rescaled feedforward=drawn",
        "feedforward=drawn",
    ],
)
def test_a_rank_builds_exactly_its_rows_of_the_first_weights(overrides):
    assert_shards_are_rows_of_the_whole(blueprint_of("dim=16", "depth=2", "heads=2", *overrides.split()))


@pytest.mark.parametrize("overrides", ["", "depth=3 attention=mqa feedforward=drawn vocab_size=60"])
def test_a_rank_loads_exactly_its_rows_of_a_checkpoint_and_of_what_a_transfer_makes(overrides):
    plugformer.save(small().to(torch.bfloat16), "stored")
    assert_shards_are_rows_of_the_whole(blueprint_of("pretrained=stored", *overrides.split()))


def test_a_rank_loads_exactly_its_rows_of_a_hugging_face_model():
    tiny("MixtralForCausalLM", "theirs")
    assert_shards_are_rows_of_the_whole(blueprint_of("pretrained=theirs", "attention=mqa"))


@pytest.mark.parametrize("pretrained", [False, True])
def test_building_holds_a_shard_and_little_more(pretrained):
    blueprint = job(*SHARDED, *DEEP, "feedforward=experts").blueprint
    if pretrained:
        plugformer.save(blueprint.create(), "stored")
        blueprint = blueprint_of("pretrained=stored")
    with PeakBytes() as peak:
        model = blueprint.create(holder=Shards(Ranks(0, 4, "fsdp"), CPU))
    assert 1 / 4 < peak.most / (4 * sum(p.numel() for p in model.parameters())) < 1 / 4 + 2 / 16


def test_the_probes_of_a_sharded_run_hold_a_few_layers():
    """The rehearsal has the most: the spare model, its rebuilt twin, a copy of their weights, and the activations."""
    found = job(*SHARDED, *DEEP, "feedforward=experts")
    with PeakBytes() as peak:
        checks.refuse_leaks(found, "trained")
    assert peak.most / (4 * found.costs.parameters) < 5 / 16


class Faulty(plugformer.FeedForward):
    """Only the last layer has the fault."""

    def __init__(self, dim, layer, depth, *, fault: str):
        super().__init__()
        self.matrix, self.fault = torch.nn.Parameter(torch.randn(dim, 3) / dim), fault if layer == depth - 1 else None
        self.out, self.calls = plugformer.Linear(3, dim), 1

    def forward(self, x, context):
        self.calls += self.training and self.fault == "state"
        return self.calls * self.out((x.flip(1) if self.fault == "leak" else x) @ self.matrix)


@pytest.mark.parametrize(("fault", "message"), [("leak", "leaks the future"), ("state", "saving would lose")])
def test_they_still_find_a_fault_of_the_last_layer(fault, message):
    plugformer.register("feedforward", "faulty", Faulty)
    with pytest.raises(plugformer.ConfigError, match=message):
        checks.refuse_leaks(job(*SHARDED, "depth=3", "feedforward=faulty", f"feedforward.fault={fault}"), "trained")


def test_a_transposed_bare_matrix_is_still_refused():
    plugformer.register("feedforward", "faulty", Faulty)
    with pytest.raises(plugformer.PluginError, match=r"multiplies by it as \[inputs, outputs\]"):
        build(job(*SHARDED, "depth=3", "feedforward=faulty", "feedforward.fault=no_other", *MUP.split()))


def test_a_streamed_model_gives_the_same_logits_and_holds_a_layer_at_a_time(registry):
    model, inputs = small(*DEEP, "block=publisher", "feedforward=drawn", "loops=2").float(), tokens(1, 2)
    tensors = tensors_of(model)
    with torch.no_grad():
        with PeakBytes() as peak:
            logits = streamed(model.spec, registry, lambda name: tensors[name].clone())(inputs).logits
        torch.testing.assert_close(logits, model(inputs).logits)
    assert peak.most < 3 / 16 * sum(tensor.nbytes for tensor in tensors.values())


def test_a_file_written_in_blocks_holds_what_safetensors_would_write(tmp_path):
    tensors = {
        "flags": torch.tensor([True, False, True]),
        "half": torch.randn(5, 3).bfloat16(),
        "none": torch.empty(0, 2),
        "count": torch.tensor(7),
        "turned": torch.randn(2, 3).T,
        "ü": torch.randn(4, 3)[:1, 1],
    }
    blocks = [block for tensor in tensors.values() for block in (tensor.tensor_split(4) if tensor.ndim else [tensor])]
    write_tensors(ours := tmp_path / "ours", {name: t.to("meta") for name, t in tensors.items()}, blocks, {"a": "b"})
    torch.testing.assert_close(load_file(ours), tensors, rtol=0, atol=0)
    save_file({name: t.clone(memory_format=torch.contiguous_format) for name, t in tensors.items()}, "it", {"a": "b"})
    files = ours.read_bytes(), (tmp_path / "it").read_bytes()
    first, second = (json.loads(each[8 : 8 + int.from_bytes(each[:8], "little")]) for each in files)
    assert first == second
    for wrong in (blocks[:-4], [torch.ones(4, dtype=torch.bool), *blocks], [block.double() for block in blocks]):
        with pytest.raises(ValueError, match="do not fit"):
            write_tensors(ours, tensors, wrong)


def estimate_of(*overrides):
    found = job("task=copy", "dim=256", "depth=32", "train.length=8", *overrides)
    return found.memory_estimate(found.blueprint.outline())


def test_a_model_that_no_host_holds_is_refused_unless_its_shards_fit(monkeypatch):
    weights = 4 * sum(parameter.numel() for parameter in estimate_of().model.parameters())
    for place in ("blueprint", "training.devices.memory", "training.devices.hardware"):
        monkeypatch.setattr(f"plugformer.{place}.host_memory", lambda: weights // 3)
    spread = "devices=2", "nodes=16", "train.batch_size=32"
    found = job("task=copy", "dim=256", "depth=32", "train.length=2", *spread, "parallel=fsdp")
    found.blueprint.create(holder=Shards(found.ranks, CPU))
    for parallel in ("hsdp", "ddp"):
        with pytest.raises(plugformer.ConfigError, match="for each of its 2 ranks"):
            estimate_of(*spread, f"parallel={parallel}")


def test_gradients_are_reduced_once_only_if_a_rank_has_room_for_them_whole(monkeypatch):
    estimate = estimate_of("devices=2", "parallel=fsdp", "train.accumulate=2")
    gradients, needed = 4 * sum(parameter.numel() for parameter in estimate.model.parameters()), estimate.ample()
    monkeypatch.setattr(Hardware, "memory", 2 * needed)
    assert estimate.reduces_once()
    monkeypatch.setattr(Hardware, "memory", 2 * needed - 2)
    assert not estimate.reduces_once() and estimate.ample() == needed - gradients
