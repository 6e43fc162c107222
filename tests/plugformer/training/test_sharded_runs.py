"""Four CPU ranks as two nodes, under `fsdp` and `hsdp`, against one process. The model's parts are a plugin's."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import plugformer
from plugformer.registry.discovery import load_file
from plugformer.training.folder.checkpoint import save_model
from plugformer.training.loop import train
from plugformer.training.trainer import Trainer
from support import assert_close, first_weights, two_nodes
from support.runs import assert_same_weights, job, result, weights
from support.two_nodes import RUN

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nodes")
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    environment = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": loopback, "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-m", two_nodes.__name__]
    subprocess.run(command, cwd=folder, env=os.environ | environment, check=True, timeout=600)
    return folder


@pytest.fixture(autouse=True)
def seen(folder, registry, monkeypatch):
    monkeypatch.chdir(folder)
    load_file(Path(first_weights.__file__))
    return json.loads(Path("seen.json").read_text())


@pytest.mark.parametrize("parallel", ["fsdp", "hsdp"])
def test_ranks_begin_with_the_weights_of_one_process_and_go_back_to_them(parallel):
    save_model(Trainer(job(*RUN)), Path("first/checkpoint"))
    assert_same_weights(f"first-{parallel}", "first")
    ours, theirs = (Path(run, "checkpoint/plugformer.json").read_text() for run in (f"first-{parallel}", "first"))
    found, expected = json.loads(ours), json.loads(theirs)
    assert_close(torch.tensor(found["sample_outputs"].pop("logits")), expected["sample_outputs"].pop("logits"))
    assert found == expected
    for rank in range(4):
        torch.testing.assert_close(torch.load(f"{parallel}-{rank}.pt"), weights("first"), rtol=0, atol=0)


def test_gradients_are_reduced_once_if_all_have_room_and_once_across_nodes_in_any_case(seen):
    """There are three groups of weights, two micro-batches, and 16 rows in a matrix."""
    (alone := Trainer(job(*RUN))).step(0)
    norm = pytest.approx(float(alone.grad_norm), rel=1e-5)
    assert seen["fsdp"] == {"norm": norm, "reductions": 3, "across": 0, "rows": 4}
    assert seen["fsdp without room"] == {"norm": norm, "reductions": 6, "across": 0, "rows": 4}
    assert seen["hsdp"] == seen["hsdp without room"] == {"norm": norm, "reductions": 3, "across": 3, "rows": 8}


@pytest.mark.parametrize("case", two_nodes.IDLE)
def test_ranks_that_use_different_parameters_get_the_gradients_of_one_process(case):
    plugformer.register("block", "choosing", two_nodes.Choosing)
    _, *keys = two_nodes.IDLE[case][0].split()
    found, expected = torch.load("idle.pt")[case], two_nodes.idle_gradients(*keys, "train.accumulate=8")
    assert expected["decoder.layers.0.experts.8.weight"] is None
    torch.testing.assert_close(found, expected)


def test_a_failed_write_is_reported_and_leaves_no_rank_waiting(seen):
    assert "Cannot write a checkpoint" in seen["unwritable"]


def test_hsdp_matches_one_process_and_resumes_in_any_mode():
    expected = train(job(*RUN), Path("alone"))
    assert (result("narrowed")["status"], result("narrowed")["steps"]) == ("interrupted", 2)
    train(job(*RUN, "out=narrowed", "resume=true"), Path("narrowed"))
    for run in ("hsdp", "switched", "narrowed"):
        assert_close(torch.tensor(result(run)["curve"])[:, 1], torch.tensor(expected["curve"])[:, 1], 1e-5)
        assert result(run)["validations"] == [pytest.approx(each, abs=1e-4) for each in expected["validations"]]
        torch.testing.assert_close(weights(run), weights("alone"), rtol=0, atol=1e-4)
