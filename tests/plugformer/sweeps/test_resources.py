"""How many runs a machine takes at once, and where each goes."""

import random
import threading
from dataclasses import replace

import pytest
import torch

from plugformer.registry.errors import ConfigError
from plugformer.sweeps.outcomes import Outcome
from plugformer.sweeps.running import resources as module
from plugformer.sweeps.running.resources import CrowdedOut, Demand, Resources
from support.runs import job
from support.sweeps import TINY

GB = 10**9


def on_gpu(gigabytes=0, **keys):
    return Demand(cuda=True, gpu_memory=gigabytes * GB, **keys)


def cards(*free, at_once=32):
    return Resources(1, at_once, 8, tuple(each * GB for each in free))


def started(resources, demands):
    """The shares of those that start at once."""
    running = []
    for demand in demands:
        if (share := resources.place(demand, running)) is None:
            break
        running.append(share)
    return running


def gpus_of(resources, demands):
    return [share.gpus for share in started(resources, demands)]


@pytest.mark.parametrize(
    ("demands", "at_once", "threads"),
    [
        ([Demand()] * 20, 8, 1),
        ([Demand()] * 3, 3, 2),
        ([Demand()], 1, None),
        ([Demand(devices=4)], 1, None),
        ([Demand(), Demand(devices=3)], 4, 2),
        ([Demand(threads=4)] * 9, 2, 4),
        ([Demand(threads=8)] * 9, 1, None),
        ([Demand(), Demand(memory=15 * GB)] * 5, 2, 4),
        ([Demand(memory=17 * GB)] * 9, 1, None),
        ([Demand(), Demand(timed=True)] * 5, 1, None),
        ([on_gpu()] * 9, 9, 1),
        ([on_gpu()] * 99, 32, 1),
        ([on_gpu(memory=3 * GB)] * 99, 8, 1),
        ([on_gpu(eager=True)] * 99, 8, 1),
        ([on_gpu(threads=8)] * 99, 2, 4),
        ([on_gpu(runs_per_gpu=1)] * 99, 2, 4),
        ([on_gpu(runs_per_gpu=6, eager=True)] * 99, 12, 1),
        ([on_gpu(timed=True)] * 9, 1, None),
        ([on_gpu(), Demand()] * 9, 8, 1),
    ],
)
def test_runs_fill_eight_cores_and_two_gpus_within_half_of_the_memory(monkeypatch, demands, at_once, threads):
    monkeypatch.setattr(module, "host_memory", lambda: 64 * GB)
    monkeypatch.setattr(module, "usable_cores", lambda: 8)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    resources = Resources.filled_by(demands, 8)
    assert (resources.at_once, resources.threads) == (at_once, threads)


def test_a_gpu_takes_runs_while_they_and_their_contexts_fit_in_what_others_leave():
    assert gpus_of(cards(15), [on_gpu(2)] * 9) == [(0,)] * 5
    assert gpus_of(cards(7, 15), [on_gpu(2)] * 9) == [(1,), (0,), (1,), (0,), (1,), (1,), (1,)]
    assert gpus_of(cards(15), [on_gpu(2, runs_per_gpu=2), on_gpu(2), on_gpu(2)]) == [(0,)] * 2


def test_a_large_run_has_a_gpu_to_itself_and_waits_for_one_that_is_not_taken():
    large, small = started(cards(80, 80), [on_gpu(45), *[on_gpu(1)] * 2])[:2]
    assert (large.gpus, large.runs_at_once, large.threads) == ((0,), 2, 4)
    assert (small.gpus, small.runs_at_once, small.threads) == ((1,), 32, 1)
    assert gpus_of(cards(79, 5, 80), [on_gpu(200)] * 3) == [(2,), (0,)]


def test_a_measurement_replaces_the_estimate_of_its_model_alone():
    resources, demand = cards(80), on_gpu(50, model="a")
    resources.learn(demand, Outcome("diverged", result={"peak_reserved_bytes": GB}))
    assert len(started(resources, [demand] * 20)) == 1
    resources.learn(demand, Outcome("completed", result={"peak_reserved_bytes": 10 * GB}))
    assert len(started(resources, [demand] * 20)) == 80 // (12 + 1)
    assert len(started(resources, [replace(demand, model="b")] * 20)) == 1
    resources.distrust(demand)
    assert len(started(resources, [demand] * 20)) == 1


def test_a_measurement_serves_the_other_seeds_and_rates_but_no_other_batch_size():
    usual, reseeded, larger = (
        Demand.of(job("task=copy", *keys)).model for keys in [(), ("seed=1", "train.lr=0.5"), ("train.batch_size=99",)]
    )
    assert reseeded == usual != larger


def test_a_run_of_several_devices_takes_whole_gpus_or_a_core_for_each_rank():
    assert gpus_of(cards(80, 80, 80), [on_gpu(devices=2), on_gpu(), on_gpu(), on_gpu(devices=2)]) == [
        (0, 1),
        (2,),
        (2,),
    ]
    cpu = Resources(2, 4, 8)
    assert [share.threads for share in started(cpu, [Demand(devices=2), Demand(), Demand(devices=2)])] == [2, 2]
    assert [share.threads for share in started(cpu, [Demand(devices=16), Demand()])] == [1]
    assert len(started(cpu, [Demand(), Demand(devices=16)])) == 1


def test_every_queue_drains_and_no_gpu_is_overfilled():
    draw = random.Random(0)
    for _ in range(200):
        free = [draw.choice([0, 4, 16, 80]) for _ in range(draw.randint(1, 4))]
        resources, running = cards(*free, at_once=draw.randint(2, 12)), []
        for _ in range(20):
            devices = draw.choice([1, 1, len(free)])
            demand = on_gpu(draw.choice([0, 3, 30, 99]), devices=devices, alone=draw.random() < 0.1)
            while (share := resources.place(demand, [share for _, share in running])) is None:
                running.pop(draw.randrange(len(running)))  # this raises if it waits on an idle machine
            running.append((demand, share))
            assert len(set(share.gpus)) == devices
            for gpu in share.gpus:
                if len(there := [demand for demand, share in running if gpu in share.gpus]) > 1:
                    assert sum(GB + each.gpu_memory for each in there) <= free[gpu] * GB
                    assert not any(each.alone or each.devices > 1 for each in there)


@pytest.fixture
def launched(monkeypatch):
    """The resources of a launcher's three workers on two GPUs."""
    monkeypatch.setattr(torch, "get_num_threads", lambda: 16)
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", lambda gpu: None)
    monkeypatch.setattr(module, "_release_gpu_memory", lambda: None)
    monkeypatch.setattr(module, "SECONDS_BETWEEN_TRIES", 0.01)
    return Resources.among(3)


def test_a_launchers_workers_share_out_threads_and_gpus(launched, monkeypatch, tmp_path):
    threads, gpus = [], []
    monkeypatch.setattr(torch, "set_num_threads", threads.append)
    monkeypatch.setattr(torch.cuda, "set_device", gpus.append)
    with launched.claimed(tmp_path, on_gpu()):
        with launched.claimed(tmp_path, on_gpu()):
            pass
        with launched.claimed(tmp_path, on_gpu()), launched.claimed(tmp_path, on_gpu()):
            assert threads[-1] == 5
    assert gpus == [0, 1, 1, 0]
    assert threads[-1] == 16


def test_a_launchers_worker_waits_for_whole_gpus(launched, monkeypatch, tmp_path):
    waits, events = threading.Event(), []
    monkeypatch.setattr(module.time, "sleep", lambda seconds: waits.set())

    def wide():
        with launched.claimed(tmp_path, on_gpu(devices=2)) as share:
            events.append(share.gpus)

    with launched.claimed(tmp_path, on_gpu()):
        (thread := threading.Thread(target=wide, daemon=True)).start()
        assert waits.wait(60)
        events.append("the small run ends")
    thread.join(60)
    assert events == ["the small run ends", (0, 1)]


@pytest.mark.parametrize(
    ("error", "alone", "raised"),
    [
        (torch.OutOfMemoryError(), False, CrowdedOut),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"), False, CrowdedOut),
        (torch.OutOfMemoryError(), True, ConfigError),
        (ValueError("a fault"), False, ConfigError),
    ],
)
def test_only_a_lack_of_room_beside_others_crowds_a_run_out(launched, tmp_path, error, alone, raised):
    with pytest.raises(raised), launched.claimed(tmp_path, on_gpu(alone=alone)):
        raise ConfigError("The run has stopped.") from error


def test_a_limit_on_the_runs_of_a_gpu_is_refused_without_one(command):
    assert "would do nothing without a GPU" in command("ablate", *TINY, "runs_per_gpu=2", status=2).err
