import json
import math
import shlex
from pathlib import Path

import pytest
import torch

import plugformer
from plugformer.composition.workspace import Workspace
from plugformer.stored.format_1 import implied_identities
from plugformer.sweeps.designing.matching import matching_width
from plugformer.sweeps.groups import group_arms
from plugformer.sweeps.manifest import Arm
from plugformer.training.job import Job
from support.sweeps import DATA, TINY, report


def checkpoint(arm, seed=0):
    return plugformer.load(Path("out", arm["runs"][seed]["folder"]))


def test_arms_share_their_data_order_and_common_weights(ablate):
    arms = ablate("activation=gelu,swiglu", "seeds=2")
    (first, reseeded), (other, _) = (
        [Job.prepare(Workspace().configure([*shlex.split(arm["command"])[2:], f"seed={s}"])) for s in (0, 1)]
        for arm in arms
    )
    weights = [job.blueprint.create().state_dict() for job in (first, other, reseeded)]
    common = [name for name, tensor in weights[0].items() if "feedforward" not in name and tensor.ndim > 1]
    assert len(common) > 2
    assert all(weights[0][n].equal(weights[1][n]) and not weights[0][n].equal(weights[2][n]) for n in common)
    assert first.task.batch(0, 3, 8)["inputs"].equal(other.task.batch(0, 3, 8)["inputs"])


def test_arms_that_compute_the_same_function_show_no_difference(ablate):
    arms = ablate("arms.usual={}", "arms.again.norm=rms", "arms.exact.backend=reference", "seeds=2")
    assert [arm["verdict"] for arm in arms] == ["baseline", "no detectable difference", "no detectable difference"]
    assert arms[0]["runs"] == arms[1]["runs"]
    assert "same resolved spec as again" in report()["groups"][0]["notes"][0]


def test_matching_parameters_and_the_command_that_repeats_it(ablate, command):
    arms = ablate("attention=mha,mqa", "activation=gelu,swiglu", "feedforward.ratio=3", "match=parameters", "seeds=1")
    counts = [sum(parameter.numel() for parameter in checkpoint(arm).parameters()) for arm in arms]
    assert counts == [arm["parameters"] for arm in arms]
    assert counts == pytest.approx([counts[0]] * 4, rel=0.01)
    assert [bool(arm["matched"]) for arm in arms] == [False, False, True, True]
    command(*shlex.split(arms[3]["command"])[1:], "out=again")
    assert json.loads(Path("again/result.json").read_text())["metrics"]["val_loss"] == arms[3]["mean"]


def test_matching_tells_active_parameters_from_all(ablate):
    experts = ("feedforward=mlp,moe", "dim=64", "seeds=1")
    dense, sparse = ablate(*experts, "match=active_parameters")
    assert sparse["active_parameters"] == pytest.approx(dense["parameters"], rel=0.01)
    assert sparse["parameters"] > 2 * dense["parameters"]
    assert "active parameters" in Path("out/report.md").read_text()
    dense, sparse = ablate(*experts, "match=parameters")
    assert sparse["parameters"] == pytest.approx(dense["parameters"], rel=0.01)


def test_an_arm_with_no_mlp_cannot_be_matched(cli):
    assert "Make this arm the baseline" in cli("ablate", "feedforward=mlp,none", "match=flops", status=2).err


def test_matching_flops_gives_a_window_what_it_saves(ablate):
    full, local = ablate("pattern=full,local", "pattern.window=1", "activation=gelu", "match=flops", "seeds=1")
    saved, per_unit = 4 * 16 * (17 / 2 - 1), 4 * 16  # two products of width 16 for each key, and for each MLP unit
    assert abs(checkpoint(local).spec.stacks[0].own.feedforward.options["hidden"] - (64 + saved / per_unit)) <= 0.5
    assert local["flops_per_token"] == pytest.approx(full["flops_per_token"], rel=0.01)


def test_a_width_is_found_for_costs_that_are_not_linear_and_prefers_multiples_of_8():
    assert matching_width(lambda width: 50 + width * width, 50 + 333**2) == 333
    assert matching_width(lambda width: 10**6 + 100 * width, 10**6 + 100 * 1001) == 1000


@pytest.mark.parametrize(
    ("override", "message"), [("depth=1,8", "no MLP width comes within 1%"), ("feedforward.ratio=2,4", "would undo")]
)
def test_a_match_that_cannot_be_made_is_refused(refusal, override, message):
    assert message in refusal(override, "match=parameters")


def test_each_arm_is_reported_at_its_best_rate(ablate, command):
    arms = ablate("norm=rms,layer", "lr_grid=[1e-5,1e-2,1e30]", "seeds=2")
    for arm in arms:
        assert [(run["lr"], run["seed"], run["status"], run["counted"]) for run in arm["runs"]] == [
            (lr, seed, status, lr == 1e-2 and seed < 2)
            for lr, status in ((1e-5, "completed"), (1e-2, "completed"), (1e30, "diverged"))
            for seed in (0, 1, 1_000_000)
        ]
        losses = [run["metrics"]["val_loss"] for run in arm["runs"][:6] if not run["tuning"]]
        assert sum(losses[:2]) / 2 > sum(losses[2:]) / 2 == pytest.approx(arm["mean"])
        assert "train.lr=0.01" in arm["command"]
    assert "train.lr=1e+30 | 1 | diverged" in Path("out/report.md").read_text("utf-8")


def test_tokenizers_are_compared_in_bits_per_byte(ablate):
    chars, pieces = ablate("tokenizer=char,bpe", "train.length=4", "seeds=1")
    assert chars["metric"] == pieces["metric"] == "bits_per_byte"
    assert chars["mean"] == pytest.approx(chars["metrics"]["val_loss"]["mean"] / math.log(2))
    assert pieces["mean"] < pieces["metrics"]["val_loss"]["mean"] / math.log(2)
    assert pieces["difference"]["mean"] == pytest.approx(pieces["mean"] - chars["mean"])


def test_tokenizers_are_not_compared_where_the_task_has_no_bits_per_byte():
    def groups(metrics):
        def arm(tokenizer):
            measures = {"metrics": metrics, "identities": implied_identities({}, tokenizer, list(metrics))}
            return Arm(name=tokenizer, overrides=[], runs=[], settings={}, tokenizer=tokenizer, **measures)

        return [group.members for group in group_arms([arm("a"), arm("b"), arm("a")], None)]

    assert groups({"val_loss": False}) == [[0, 2], [1]]
    assert groups({"accuracy": True, "val_loss": False}) == [[0, 1, 2]]


@pytest.mark.parametrize("fault", ["mean", "gated", "training"])
def test_an_arm_that_leaks_the_future_is_refused(refusal, fault, device):
    message = refusal("--plugin", "gain.py", "norm=rms,gain", f"norm.fault={fault}", f"device={device.type}")
    assert "In the arm norm=gain: it leaks the future" in message
    assert ("in training mode" in message) == (fault == "training")


def test_an_arm_whose_probe_crashed_does_not_train_unprobed(ablate, monkeypatch):
    def crash_in_planning(job, passed):
        return MemoryError("for now")

    monkeypatch.setattr("plugformer.training.checks.probe_once", crash_in_planning)
    _, leaking = ablate("--plugin", "gain.py", "norm=rms,gain", "norm.fault=mean", "seeds=1", status=1)
    assert "it leaks the future" in leaking["runs"][0]["error"]


def test_a_leak_in_one_deep_layer_of_an_encoder_decoder_is_found(command):
    arm = ["depth=6", "decoder.layers.4.norm=rms,gain", "decoder.layers.4.norm.fault=gated", "task=reverse"]
    assert "leaks the future" in command("ablate", "--plugin", "gain.py", "dim=16", *arm, status=2).err


@pytest.mark.parametrize(
    "axis", ["attention=mla,lstm positional=none", "pattern=dilated,longformer", "positional=learned,alibi,t5"]
)
def test_causal_arms_pass_the_probe_with_dropout_on(command, axis, device):
    arguments = [*axis.split(), "dropout=0.3", f"device={device.type}", "--dry-run"]
    assert "could not be probed" not in command("ablate", *TINY, *arguments).out


def test_window_sizes_can_be_swept_on_a_trained_model(command):
    command("train", *TINY, "train.steps=30", "out=trained")
    sweep = (
        "ablate",
        "pretrained=trained",
        *DATA,
        "train.steps=0",
        "pattern=full,local",
        "pattern.window=1,16",
        "out=out",
    )
    command(*sweep)
    full, narrow, wide = report()["arms"]
    trained = json.loads(Path("trained/result.json").read_text())["metrics"]["val_loss"]
    assert [full["mean"], wide["mean"]] == pytest.approx([trained, trained], rel=1e-5)
    assert abs(narrow["difference"]["mean"]) > 1e-3
    assert (narrow["n"], narrow["verdict"], narrow["ci_low"]) == (1, None, None)
    assert not list(Path("out").rglob("*.safetensors"))

    model = plugformer.load("trained")
    with torch.no_grad():
        next(model.parameters()).mul_(2)
    plugformer.save(model, "trained/checkpoint")
    assert "3 to run and 0 already finished" in command(*sweep).out
    assert report()["arms"][0]["mean"] != pytest.approx(trained)


def test_each_seed_may_evaluate_its_own_checkpoint(command):
    command("train", "-m", *TINY, "seed=0,1", "out=trained")
    command("ablate", "pretrained=trained/${seed}", *DATA, "train.steps=0", "seeds=2", "out=out")
    trained = [json.loads(Path(f"trained/{s}/result.json").read_text())["metrics"]["val_loss"] for s in (0, 1)]
    assert [run["metrics"]["val_loss"] for run in report()["arms"][0]["runs"]] == pytest.approx(trained)
    assert trained[0] != trained[1]


def test_a_change_that_does_nothing_is_pointed_out(ablate):
    ablate("pattern=full,local", "pattern.window=15,16", "seeds=1")
    assert report()["notes"] == ["The pattern of pattern=local pattern.window=16 hides nothing within 16 tokens."]
    assert any("window=16 scored what the baseline did" in note for note in report()["groups"][0]["notes"])
