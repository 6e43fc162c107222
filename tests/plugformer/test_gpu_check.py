"""The runner behind `make gpu-check`, with small programs for its steps."""

import re
import signal
import subprocess
import sys
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import pytest
import torch

import plugformer
from plugformer.conformance.device.plan import Plan
from plugformer.training.devices.hardware import Hardware

ROOT = Path(__file__).parents[2]


@pytest.fixture
def runner(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    # As the script does when it starts. A shell's background job ignores SIGINT, and the steps would inherit that.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield import_module("gpu_check")
    signal.signal(signal.SIGINT, before)


def test_what_no_simulation_shows_comes_first_and_any_step_runs_alone(runner, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert runner.main([]) == 1 and "Nothing was checked" in capsys.readouterr().err
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(runner, "machine", str)
    monkeypatch.setattr(runner, "check", lambda chosen, *rest: [step.name for step in chosen])
    first = ["paths", "graphs", "mfu", "kernels", "fla"]
    assert runner.main(["first"]) == first
    assert runner.main([])[:12] == [*first, "scans", "check", "tests", "contract", "ranks", "sweep", "grid"]
    assert runner.main(["ideas", "check", "ideas"]) == ["ideas", "check"]
    with pytest.raises(SystemExit):
        runner.main(["cheque"])
    assert "cheque is not one of first, paths" in capsys.readouterr().err


def test_the_first_steps_fit_in_ten_minutes_and_need_no_other_package(runner):
    first = runner.steps(Path("data"))[: len(runner.FIRST)]
    assert sum(60 * step.minutes + runner.GRACE for step in first) <= 590
    assert [step.name for step in first if step.modules or step.files or step.models or step.gpus > 1] == ["fla"]


def test_the_first_steps_choose_every_fast_path_and_the_graphs(runner):
    plan = Plan((Hardware(torch.device("cuda"), torch.bfloat16),))
    chosen = [step.arguments[-1] for step in runner.steps(Path("data")) if "--only" in step.arguments]
    names = "\n".join(case.name for only in chosen for case in replace(plan, only=only).cases())
    sources = [path.read_text() for folder in ("components", "plugins") for path in (ROOT / folder).rglob("*.py")]
    named = {name for source in sources for name in re.findall(r'\ballowed\("([^"]+)"\)', source)}
    assert {"grouped_mm", "the chunked loss", "cuDNN attention", "FlexAttention"} <= named
    for path in (*named, "variable-length FlashAttention", "the bias by distance"):
        assert f"fast path {path}:" in names
    assert "scan fla with beta" in names and "scan fla without beta" in names and "generate " in names
    assert "wider scan by fla: channel_decay, low_rank, without beta" in names


def test_the_steps_find_the_bundled_plugins_where_nothing_is_installed(runner):
    program = "from importlib.metadata import *; print(version('plugformer'), *entry_points(group='plugformer').names)"
    with runner.as_if_installed():
        printed = subprocess.check_output([sys.executable, "-S", "-c", program], text=True)  # no site-packages
    assert {plugformer.__version__, "components", "training", "flash", "sparse", "fla"} <= set(printed.split())


@pytest.mark.cuda
@pytest.mark.slow
def test_the_speed_runs_give_an_mfu_and_name_the_card(runner, capsys):
    assert import_module("gpu_runs").main(["--small"]) == 0
    printed = capsys.readouterr().out
    assert torch.cuda.get_device_name() in printed and printed.count("\n| ") == 7
    assert "the chunked loss" in printed and "| MFU |" in printed


def test_the_steps_name_files_that_exist_and_leave_no_test_out(runner):
    steps = {step.name: step.arguments for step in runner.steps(Path("data"))}
    paths = {name: {text for text in its if text.startswith(("tests/", "benchmarks/"))} for name, its in steps.items()}
    assert [path for its in paths.values() for path in its if not (ROOT / path).exists()] == []
    ignored = {text.removeprefix("--ignore=") for text in steps["tests"] if text.startswith("--ignore=")}
    assert ignored == paths["contract"] | paths["grid"]


def test_a_step_that_fails_hangs_or_lacks_something_does_not_stop_the_rest(runner, tmp_path):
    report, step = tmp_path / "report.md", runner.Step
    hangs = "import time\ntry: time.sleep(600)\nfinally: print('found so far')"
    chosen = [
        step("fails", ("-c", "raise SystemExit('the reason')"), 1),
        step("hangs", ("-c", hangs), 2 / 60),
        step("pair", (), 1, gpus=2),
        step("peer", (), 1, modules=("no_such.peer",)),
        step("data", (), 1, files=(tmp_path / "val.en",)),
        step("reads", ("-c", f"print(open({str(report)!r}).read().count('TIMED ' + 'OUT'), 'mentions')"), 1),
    ]
    assert runner.check(chosen, report, "a card", gpus=1) == 1
    text = report.read_text()
    for expected in (
        *("| fails | FAILED", "the reason", "| hangs | TIMED OUT", "found so far", "| reads | passed", "2 mentions"),
        *("skipped: it needs 2 GPUs", "skipped: no_such.peer is not installed", "skipped: val.en is not in"),
    ):
        assert expected in text
    assert runner.check(chosen[2:], report, "a card", gpus=1) == 0
    assert runner.check(chosen[2:5], report, "a card", gpus=1) == 1
