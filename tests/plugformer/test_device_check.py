"""`plugformer check device=cpu`: what it finds, what it lets pass, and its report."""

import getpass
import json
import multiprocessing
import shlex
from dataclasses import replace
from itertools import chain, islice, product
from pathlib import Path

import pytest
import torch

import plugformer
import simulated_card
from plugformer.cli import check as command
from plugformer.components.kernels import cross_entropy
from plugformer.conformance import Check, checks
from plugformer.conformance.check import running
from plugformer.conformance.device import generation, worker
from plugformer.conformance.device import plan as planning
from plugformer.conformance.device.case import Case, Mode
from plugformer.conformance.device.plan import Plan
from plugformer.conformance.device.report import anonymous
from plugformer.plugins.flash import cuda_kernels
from plugformer.training.devices.hardware import Hardware
from support import faulty_backends as faulty
from support.sampling import in_sample, sample

pytestmark = pytest.mark.usefixtures("registry")

CPU = Hardware(torch.device("cpu"), torch.float32)
EVERY = Plan.of(CPU, narrowed=False)


def label(case):
    return f"{case.name} in {case.mode}"


def in_process(plan):
    return (case.run(index) for index, case in enumerate(plan.cases()))


@pytest.fixture
def check(cli, monkeypatch):
    """The command with a planted backend, and without the seconds that a worker takes to start."""
    monkeypatch.setattr(command, "supervised", in_process)

    def run(backend, only, *arguments, status=1):
        plugformer.register("backend", "planted", backend)
        return cli("check", "device=cpu", "--only", f"planted {only}", *arguments, status=status).out

    return run


def test_the_bundled_parts_raise_no_alarm(device, thorough):
    cases = Plan.of(replace(CPU, device=device), narrowed=False).cases()
    one_in = {"last blocks": 23, "kernels": 47, "generation": 18, "laws": 29, "compiled": 11}
    sections = [sample([case for case in cases if case.section == name], n, label) for name, n in one_in.items()]
    for case in cases if thorough else chain(*sections):
        outcome = case.run(0)
        assert (outcome.failure, outcome.skipped) == (None, None), label(case)
        assert "decoding steps: replayed" in outcome.kernels or case.section != "generation" or case.mode.autocast


def test_rounding_as_a_gpu_does_takes_under_two_thirds_of_the_tolerance(thorough):
    plugformer.register("backend", "planted", faulty.Rounding)
    tf32, halves = replace(CPU, tf32=True), [replace(CPU, dtype=dtype) for dtype in (torch.bfloat16, torch.float16)]
    for case in Plan((tf32, *halves), "planted").cases():
        if not (thorough or in_sample(label(case), 43)):
            continue
        outcome = case.run(0)
        assert outcome.failure is None and outcome.margin < 2 / 3, label(case)
    (as_float32,) = Plan((CPU,), "planted causal+window queries=65 keys=65 heads=4:2 width=64 inference").cases()
    assert "the output is off" in as_float32.run(0).failure


def test_a_wrong_last_query_is_found_in_each_precision_and_can_be_reproduced(check, cli):
    failures = json.loads(check(faulty.LastQuery, "causal+padding queries=65", "--json"))["failures"]
    assert {failure["precision"] for failure in failures} == {"float32", "bfloat16", "float16"}
    for failure in failures:
        assert failure["kernels"] == ["planted: LastQuery"]
        assert failure["case"].endswith("inference") and "heads=4:4" not in failure["case"]
        assert "at token 64 (of 0 to 64)" in failure["found"]
    again = cli(*shlex.split(failures[0]["reproduce"])[1:], "--json", status=1).out
    assert json.loads(again)["failures"] == failures[:1]
    assert "check: passed" in check(faulty.LastQuery, "causal+padding queries=64", status=0)


@pytest.mark.parametrize(
    ("backend", "only", "precisions", "found"),
    [
        (faulty.InBfloat16, "causal queries=17", 1, "the output is off by 6"),
        (faulty.KeyGradient, "none queries=17", 3, "the gradient of the keys is off"),
        (faulty.BiasGradient, "causal+t5 queries=17", 3, "the gradient of the bias's weight 0 is off by 5.0e-01"),
    ],
)
def test_planted_faults_are_found(check, backend, only, precisions, found):
    failures = json.loads(check(backend, only, "--json"))["failures"]
    assert len({failure["precision"] for failure in failures}) == precisions
    assert failures[0]["precision"] == "bfloat16"
    assert all(found in failure["found"] for failure in failures)


def test_an_exception_is_reported_without_paths_and_the_rest_still_runs(check):
    report = check(faulty.Raises, "causal+window queries=6", "precision=fp16")
    assert "## plugformer check: FAILED" in report and f"| torch | {torch.__version__} |" in report
    assert "**planted: Raises, in float16**" in report and "no kernel in kernel.py" in report
    assert "| float16 | 4 | 4 | 0 | 0 |" in report and "bfloat16" not in report
    assert "falling back" in report and str(Path.home()) not in report


@pytest.mark.parametrize(
    ("text", "cleaned"),
    [
        ('File "/tmp/torchinductor_ada/ab/cd.py", line 3', 'File "cd.py", line 3'),
        (r"cl.exe failed in C:\Users\ada\AppData\Temp\k.cpp", "cl.exe failed in k.cpp"),
        (
            "gcc -I/home/ada/include -L/opt/lab/lib: no /tmp/torchinductor_ada",
            "gcc -Iinclude -Llib: no torchinductor_NAME",
        ),
        ("adaptive and/or 1/2, see https://pytorch.org/docs", "adaptive and/or 1/2, see https://pytorch.org/docs"),
    ],
)
def test_a_report_names_no_folder_and_no_user(text, cleaned, monkeypatch):
    monkeypatch.setattr(getpass, "getuser", lambda: "ada")
    assert anonymous(text) == cleaned


def test_a_bundled_backend_that_did_not_load_is_a_failure(cli, registry, monkeypatch):
    assert "check: passed" in cli("check", "device=cpu", "--only", "backends load").out  # in a real worker
    monkeypatch.setattr(command, "supervised", in_process)
    del registry["backend"]._claims["sparse"]
    assert "there is no backend=sparse" in cli("check", "device=cpu", "--only", "backends load", status=1).out


def test_cases_that_were_skipped_are_not_reported_as_passed(check):
    report = check(faulty.Rounding, "causal+dropout queries=17")
    assert "check: incomplete" in report and "Rounding declines: dropout" in report
    assert "check: passed, with 2 skipped" in check(faulty.OddLengthsOnly, "none queries=3", "precision=fp32", status=0)


def test_an_interrupt_still_prints_what_was_found(check, monkeypatch):
    def interrupted(plan):
        yield from islice(in_process(plan), 3)
        raise KeyboardInterrupt

    monkeypatch.setattr(command, "supervised", interrupted)
    report = check(faulty.LastQuery, "none", "precision=float32", status=130)
    assert "check: incomplete" in report and "| float32 | 3 | 0 | 0 | 29 |" in report


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_worker_that_dies_or_hangs_is_replaced(cli, monkeypatch):
    """Forked workers start at once, and know the planted backend."""
    plugformer.register("backend", "planted", faulty.Fatal)
    forking = multiprocessing.get_context("fork")
    monkeypatch.setattr(multiprocessing, "get_context", lambda method: forking)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)  # OpenMP's threads do not survive a fork
    monkeypatch.setattr(worker, "TIMEOUT", 5)
    found = json.loads(cli("check", "device=cpu", "--only", "planted none queries=15", "--json", status=1).out)
    assert [failure["found"] for failure in found["failures"]] == [
        "the process died with status -9",
        "it gave no answer in 5 s",
    ]
    assert [(row["passed"], row["not run"]) for row in found["precisions"].values()] == [(0, 1), (2, 0), (0, 1)]


@pytest.mark.parametrize(("dtype", "beams"), [(torch.float32, 1), (torch.bfloat16, 2)])
def test_steps_that_go_wrong_past_128_cached_tokens_are_found(dtype, beams):
    class Misreading(faulty.Planted):
        def attend(self, request, exact, query, key, value):
            if query.shape[2] > 1 or key.shape[2] <= 128:
                return exact(query, key, value)
            return exact(query, key, value.roll(1, 2))

    plugformer.register("backend", "planted", Misreading)
    decode = generation.Decode("backend=planted depth=1", (126,), beams, new=6)
    outcome = Case("", "", Mode(replace(CPU, dtype=dtype)), lambda *given: generation.compare(decode, *given)).run(0)
    assert "new token 4, after 129 tokens" in outcome.failure
    assert outcome.kernels == {"planted: Misreading", "decoding steps: not replayed"}


def test_on_a_gpu_few_kernels_are_compiled_and_all_but_the_fast_paths_come_last():
    cases = Plan(tuple(replace(hardware, device=torch.device("cuda")) for hardware in EVERY.precisions)).cases()
    first = next(index for index, case in enumerate(cases) if case.section == "compiled")
    assert sum(case.compiles for case in cases[:first]) == 2
    assert sum(case.compiles for case in cases) == 16 and all(case.compiles for case in cases[first:])
    long = [c.name for c in cases[:first] if c.name.startswith("sparse") and c.test.args[1].queries >= 128]
    assert all("dropout" in name for name in long)
    assert len({(case.name, case.mode) for case in cases}) == len(cases)


def test_each_feature_meets_every_length_width_and_group_with_and_without_gradients():
    calls = [case.test.args[1] for case in Plan((CPU,), "flash ").cases() if case.section in ("last blocks", "kernels")]
    for features, gradients in product(planning.FEATURES, (False, True)):
        its = [call for call in calls if (call.features, call.gradients) == (features, gradients)]
        assert {call.length for call in its} == set(planning.LENGTHS)
        assert {(call.width, call.key_heads) for call in its} == set(product(planning.WIDTHS, planning.KEY_HEADS))


def test_hardware_keys_go_with_a_part_wherever_they_stand(cli, monkeypatch):
    seen = []

    def noting(component, *options, **named):
        seen.append((component, options, named["tf32"], torch.are_deterministic_algorithms_enabled()))
        return [Check(running, Mode(CPU).subject(["depth=1"], 4))]

    monkeypatch.setattr(command, "checks", noting)
    cli("check", "device=cpu", "norm=rms", "depth=1", "deterministic=true")
    cli("check", "device=cpu", "depth=1", "--plugin", faulty.__file__)
    assert seen == [("norm=rms", ("depth=1",), False, True), ("backend=fatal", ("depth=1",), False, False)]
    assert "Say what to check" in cli("check", status=2).err
    assert "no case has that" in cli("check", "device=cpu", "--only", "nonesuch", status=2).err
    assert "Leave it out" in cli("check", "norm=rms", "--only", "causal", status=2).err


def test_tf32_gets_float16s_tolerance_and_its_float64_twin_does_not():
    subjects = [
        checks("importer=huggingface", **named)[0].subject for named in ({"tf32": True}, {"dtype": torch.float16}, {})
    ]
    assert subjects[0].tolerance == subjects[1].tolerance > subjects[2].tolerance > subjects[0].in_float64.tolerance


def of_this_card(only):
    dtype = torch.bfloat16 if torch.cuda.get_device_capability()[0] >= 8 else torch.float16
    return Plan((Hardware(torch.device("cuda"), dtype),), only)


@pytest.mark.cuda
def test_each_fast_paths_cases_reach_it_where_the_card_has_it():
    for case in of_this_card("fast path").cases():
        outcome = case.run(0)
        assert outcome.failure is None, case.name
        if torch.cuda.get_device_capability()[0] == 9 and "cuDNN" not in case.name:
            assert outcome.skipped is None and outcome.kernels, case.name


@pytest.mark.cuda
def test_a_fault_in_the_loss_is_a_failure_in_a_report_that_names_the_card(cli, monkeypatch):
    original = cross_entropy.sums_and_gradients
    monkeypatch.setattr(cross_entropy, "sums_and_gradients", lambda *given: [1.2 * each for each in original(*given)])
    monkeypatch.setattr(command, "supervised", in_process)
    report = cli("check", "device=cuda", "precision=auto", "--only", "chunked loss: plain", status=1).out
    assert "the output is off by 2" in report and torch.cuda.get_device_name() in report
    assert ("The card is simulated" in report) == bool(simulated_card.KERNELS)


@pytest.mark.cuda
def test_a_case_for_cudnn_does_not_pass_where_another_kernel_ran(monkeypatch):
    can_use = cuda_kernels._can_use
    monkeypatch.setattr(cuda_kernels, "_can_use", lambda *given: (can_use(*given)[0], False, can_use(*given)[2]))
    monkeypatch.setattr(torch.backends.cuda, "cudnn_sdp_enabled", lambda: True)
    outcome = of_this_card("fast path cuDNN").cases()[0].run(0)
    assert outcome.failure is None and "PyTorch does not take cuDNN" in outcome.skipped
