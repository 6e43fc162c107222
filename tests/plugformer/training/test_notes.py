"""Every warning of a run reaches its record."""

import json
import logging
import warnings
from pathlib import Path

import pytest
import torch

import plugformer
from plugformer.registry.warning_notes import MOST_FROM_ONE_LINE, cache_with_warnings, recording_warnings
from support.runs import TINY, result

RUN = (*TINY, "task=copy", "train.steps=3", "train.batch_size=2")
OWN = ["Warning: built", "Warning: trained", "Warning: scored", "logged"]

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def noisy(registry, workplace):
    class Noisy(torch.nn.Module):
        def __init__(self, dim: int):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(dim))
            warnings.warn("built", plugformer.PluginWarning, stacklevel=1)
            warnings.warn("old", DeprecationWarning, stacklevel=1)
            warnings.warn("This is deprecated.", stacklevel=1)

        def forward(self, x):
            warnings.warn("trained" if self.training else "scored", stacklevel=2)
            logging.getLogger("plugformer").warning("log%s", "ged")
            return self.weight * x

    plugformer.register("norm", "noisy", Noisy)


def test_each_warning_is_noted_once_in_each_run_even_if_the_terminal_hides_it(caplog):
    caplog.set_level(logging.ERROR)
    for out in "ab":
        run = plugformer.train(*RUN, "norm=noisy", f"out={out}", quiet=True)
        assert sorted(run.result["notes"]) == sorted(OWN)
        assert json.loads(Path(out, "run.json").read_text())["notes"] == result(out)["notes"] == run.result["notes"]
    assert plugformer.train(*RUN, "out=c", quiet=True).result["notes"] == []


def test_a_warning_outlives_a_resume_but_not_an_overwrite():
    class Once(plugformer.Callback):
        def on_step(self, run, figures):
            warnings.warn("at the first step", RuntimeWarning, stacklevel=1)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        plugformer.train(*RUN, "out=a", callbacks=Once(), quiet=True)
    assert json.loads(Path("a/run.json").read_text())["notes"] == ["Warning: at the first step"]
    assert plugformer.train(*RUN, "out=a", "resume=true", quiet=True).result["notes"] == ["Warning: at the first step"]
    assert plugformer.train(*RUN, "out=a", "overwrite=true", quiet=True).result["notes"] == []


@pytest.mark.parametrize(("action", "times_shown"), [("default", 1), ("ignore", 0)])
def test_the_callers_filters_still_decide_what_is_shown(action, times_shown):
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter(action)
        with recording_warnings() as outer, recording_warnings() as inner:
            for _ in range(2):
                warnings.warn("this", stacklevel=1)
    assert outer == inner == ["Warning: this"] and len(shown) == times_shown
    with warnings.catch_warnings(), recording_warnings(), pytest.raises(UserWarning):
        warnings.simplefilter("error")
        warnings.warn("this", stacklevel=1)


def test_a_line_that_warns_at_every_step_does_not_flood_the_notes():
    with recording_warnings() as notes:
        for step in range(100):
            warnings.warn(f"step {step}", stacklevel=1)
    assert len(notes) == MOST_FROM_ONE_LINE


def test_a_cached_call_gives_its_warnings_again():
    calls = []

    @cache_with_warnings()
    def read(name):
        calls.append(name)
        warnings.warn(name, stacklevel=1)

    read("a")
    with recording_warnings() as notes:
        read("a")
    assert calls == ["a"] and notes == ["Warning: a"]


def test_eval_notes_its_own_warnings():
    plugformer.train(*RUN, "norm=noisy", "out=a", quiet=True)
    notes = plugformer.evaluate("pretrained=a", quiet=True)["notes"]
    assert {"Warning: built", "Warning: scored", "logged"} <= set(notes) and len(set(notes)) == len(notes)


def test_each_run_of_a_sweep_notes_the_warnings_of_the_task_that_they_share(each_executor, registry):
    class Doubtful(registry["task"]["copy"].cls):
        def __init__(self, length: int):
            super().__init__(length, examples=4)
            warnings.warn("read", stacklevel=1)

    plugformer.register("task", "doubtful", Doubtful)
    runs = plugformer.multirun(*RUN, "task=doubtful", "norm=noisy", "seed=0,1,2", "out=a", quiet=True)
    assert [sorted(run.result["notes"]) for run in runs] == [sorted([*OWN, "Warning: read"])] * 3


def test_a_warning_as_a_plugin_loads_reaches_each_run_of_a_sweep_and_every_report():
    hook = (
        "@plugformer.hookimpl\ndef plugformer_register(registry):\n    registry.add('activation', 'sign', Softsign)\n"
    )
    Path("sign.py").write_text(
        f"import plugformer, warnings\nfrom torch.nn import Softsign\nwarnings.warn('Loud')\n{hook}"
    )
    keys = "activation=sign", "seeds=2", "hydra/launcher=basic", "out=sweep"
    plugformer.ablate(*RUN, *keys, plugins=["sign.py"], quiet=True)
    records = [*Path("sweep").glob("runs/*/*/r*.json"), *Path("sweep").glob("report.*"), Path("sweep/runs.csv")]
    assert len(records) == 9 and all("Warning: Loud" in path.read_text() for path in records)
