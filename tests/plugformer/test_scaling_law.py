"""fit_scaling_law, on losses from a known law."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy.optimize import least_squares

import plugformer
from plugformer.sweeps.analysis.law_points import law_points
from support.sweeps import DATA

TRUTH = {"E": 1.7, "A": 400.0, "B": 410.0, "alpha": 0.34, "beta": 0.28}
N, D = (grid.flatten() for grid in np.meshgrid(np.geomspace(1e7, 1e10, 6), np.geomspace(1e9, 1e12, 6)))


def law(n, d):
    return 1.7 + 400 / n**0.34 + 410 / d**0.28


def test_it_recovers_a_law_and_ignores_an_outlier():
    losses = law(N, D)
    assert plugformer.fit_scaling_law(list(N), D, losses, resamples=0)(10**12, 10**13) == pytest.approx(law(1e12, 1e13))
    losses[7] *= 1.5
    fit = plugformer.fit_scaling_law(N, D, losses, resamples=0)
    assert {name: getattr(fit, name) for name in TRUTH} == pytest.approx(TRUTH, rel=0.03)


def test_it_finds_the_minimum_that_scipys_robust_least_squares_does():
    losses = law(N, D) * np.exp(0.01 * np.random.default_rng(0).normal(size=len(N)))

    def residuals(p):
        return np.log(p[0] + np.exp(p[1]) / N ** p[3] + np.exp(p[2]) / D ** p[4]) - np.log(losses)

    exact = {"ftol": 1e-14, "xtol": 1e-14, "gtol": 1e-14, "max_nfev": 20_000}
    theirs = least_squares(residuals, [1.7, 6, 6, 0.34, 0.28], loss="huber", f_scale=1e-3, **exact).x
    fit = plugformer.fit_scaling_law(N, D, losses, resamples=60)
    assert [fit.E, np.log(fit.A), np.log(fit.B), fit.alpha, fit.beta] == pytest.approx(theirs, rel=1e-3)
    assert all(low < TRUTH[name] < high for name, (low, high) in fit.intervals.items())
    assert 0.01 < np.ptp(fit.intervals["alpha"]) < 0.15


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((N[:5], D[:5], law(N, D)[:5]), "at least 6 different pairs"),
        ((N[:12], D[:12], law(N, D)[:12]), "3 different numbers of tokens"),
        ((N, 20 * N, law(N, 20 * N)), "move together"),
        ((N, D, law(N, D)[1:]), "36 tokens, 35 losses"),
        ((N, D, [np.nan] * 36), r"losses\[0\] is nan"),
        ((N, ["many"] * 36, N), "tokens must be a list of numbers"),
        ((N, D), "Give parameters, tokens and losses"),
        (("nowhere",), "not a folder"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(plugformer.InputError, match=message):
        plugformer.fit_scaling_law(*arguments)


@pytest.mark.parametrize(
    ("losses", "fault"),
    [
        (law(1e8, D), "does not fall with the parameters"),
        (law(N.max() / N * 1e7, D), "parameters"),
        (law(N, 1e10), "does not fall with the tokens"),
        (law(1e8, D) + (1e7 / N) ** 4, "alpha is 4"),
    ],
)
def test_a_term_that_the_runs_do_not_determine_is_refused(losses, fault):
    with pytest.raises(plugformer.InputError, match=f"follow no scaling law.*{fault}"):
        plugformer.fit_scaling_law(N, D, losses, resamples=0)


def test_a_floor_that_the_runs_cannot_pin_down_gets_a_wide_interval():
    losses = (law(N, D) - 1.72) * np.exp(0.03 * np.random.default_rng(1).normal(size=len(N)))
    low, high = plugformer.fit_scaling_law(N, D, losses, resamples=40).intervals["E"]
    assert low < 1e-3 < high


def test_a_folder_of_runs(workplace):
    """Real runs, whose losses are then replaced by a law's. The second design and the second rate are worse."""
    given = *DATA, "depth=1", "heads=1", "train.batch_size=2", "device=cpu", "out=out"
    plugformer.multirun(*given, "dim=4,8,16", "train.steps=1,2,4", quiet=True)
    for name, extra in (("rate", "train.lr=0.1"), ("norm", "norm=layer")):
        plugformer.train(*given, "dim=4", "train.steps=1", extra, f"out=out/{name}", quiet=True)
    for path in Path("out").glob("*/result.json"):
        result = json.loads(path.read_text())
        result["metrics"]["val_loss"] = law(result["parameters"], result["tokens"]) + 50 * path.parent.name.isalpha()
        path.write_text(json.dumps(result))
    with pytest.raises(plugformer.InputError, match=r"differ in norm \(rms, layer\).*where='norm=rms'"):
        plugformer.fit_scaling_law("out")
    with pytest.raises(plugformer.InputError, match="must be text"):
        plugformer.fit_scaling_law("out", where="dim=4,8")
    plugformer.train(*given, "dim=4", "train.steps=1", "train.warmup=1", "out=out/warm", quiet=True)
    with pytest.raises(plugformer.InputError, match=r"differ in train.warmup"):
        plugformer.fit_scaling_law("out", where="norm=rms train.lr=3e-3")
    fit = plugformer.fit_scaling_law(Path("out"), where="norm=rms train.warmup=null", resamples=0)
    assert (fit.runs, fit.alpha, fit.beta) == pytest.approx((9, 0.34, 0.28), rel=0.01)
    _check_incomplete_runs(fit)


def _check_incomplete_runs(whole):
    """`out/0` and `out/rate` are one size and budget at two rates, of which the first is better."""

    def fit():
        return plugformer.fit_scaling_law("out", where="norm=rms train.warmup=null", resamples=0)

    def edit(name, **changes):
        path = Path("out", name, "result.json")
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    def points():
        return law_points(Path("out"), "norm=rms train.warmup=null", "val_loss")[2]

    for status in ("interrupted", "failed"):
        edit("0", status=status)
        with pytest.raises(plugformer.InputError, match=r"out.0 is (unfinished|failed), so the best loss"):
            fit()
    edit("0", status="completed")
    best = points()[0]
    shutil.copytree("out/0", "out/0-again")
    for ending in ({"status": "diverged"}, {"status": "completed", "stopped": "no progress"}):
        edit("0-again", seed=1, **ending)
        assert points()[0] == pytest.approx(best + 50)
    shutil.rmtree("out/rate")
    with pytest.raises(plugformer.InputError, match="0-again diverged, was stopped early"):
        fit()
    shutil.rmtree("out/0-again")
    edit("8", status="interrupted")
    assert (fit().runs, fit().alpha) == pytest.approx((8, whole.alpha), rel=0.01)
