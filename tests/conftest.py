import copy
import gc
import os
from collections import defaultdict

import pytest
import torch

from simulated_card import KERNELS

pytest.register_assert_rewrite("support")
if "PYTEST_XDIST_WORKER" in os.environ:  # the workers share the cores, and so do the commands that they start
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
gc.set_threshold(50_000)  # at Python's 700, the collector keeps rescanning the imports of PyTorch and transformers


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="run the slow cases of which CI takes only a sample")


def pytest_configure(config):
    # A bare `check()` only warns of a law that it skipped, and the test would pass. See support.kit.assert_laws_hold.
    config.addinivalue_line("filterwarnings", "error::plugformer.conformance.CheckSkipped")


def pytest_collection_modifyitems(config, items):
    """Without --thorough, leave out the cases marked `thorough`, and those that a `covering` test can do without."""
    from support.sampling import covering

    if config.getoption("--thorough"):
        return
    spare, products = {item for item in items if item.get_closest_marker("thorough")}, defaultdict(list)
    for item in items:
        if (marker := item.get_closest_marker("covering")) and not (item in spare or item.get_closest_marker("cuda")):
            products[item.function, marker.args].append(item)
    for (_, strength), cases in products.items():
        kept = covering({item.name: item.callspec.params for item in cases}, *strength)
        spare.update(item for item in cases if item.name not in kept)
    config.hook.pytest_deselected(items=[item for item in items if item in spare])
    items[:] = [item for item in items if item not in spare]


def pytest_runtest_setup(item):
    """Skip a test whose markers ask for another card than this one."""
    markers = {marker.name for marker in item.iter_markers()}
    if "cuda" in markers and not torch.cuda.is_available():
        pytest.skip("no GPU")
    if "simulated" in markers and not KERNELS:
        pytest.skip("only the simulated card can show this")
    if KERNELS and ("builds_kernels" in markers) != (KERNELS == "compile"):
        pytest.skip(f"not for --kernels {KERNELS}")


@pytest.fixture
def thorough(request):
    return request.config.getoption("--thorough")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def no_wait_for_the_disk(monkeypatch):
    """Only a power cut could show the difference. The commands that a test starts as processes still wait."""
    monkeypatch.setattr(os, "fsync", os.fstat)


@pytest.fixture(autouse=KERNELS == "emulate")
def flex_by_formula(request, monkeypatch):
    """Compiling and interpreting one FlexAttention kernel takes many seconds, so only tests that ask for it do that."""
    from support import flex_formula

    if not request.node.get_closest_marker("runs_flex_kernels"):
        monkeypatch.setattr("plugformer.plugins.sparse.flex._compiled", lambda its: getattr(flex_formula, its.__name__))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    from support.sampling import in_sample

    sample = request.node.get_closest_marker("gpu_sample")
    if request.param == "cuda" and sample and not in_sample(request.node.name, sample.args[0], "gpu"):
        pytest.skip("not in the GPU's sample")
    return torch.device(request.param)


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs the command line in this process, in an empty folder, and checks its exit status."""
    from plugformer.cli.main import main

    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        returned = main([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        assert returned == status, printed.out + printed.err
        return printed

    return run


@pytest.fixture
def registry():
    """The process's registry, with whatever a test adds to it gone afterwards."""
    from plugformer.registry.discovery import installed, load_file

    shared = installed()
    before = copy.copy(vars(shared))
    for name in ("components", "configs"):
        shelves = {group: copy.copy(shelf) for group, shelf in before[name].items()}
        for shelf in shelves.values():
            shelf._claims = {key: dict(claims) for key, claims in shelf._claims.items()}
        setattr(shared, name, shelves)
    shared.failures = dict(shared.failures)
    yield shared
    vars(shared).update(before)
    load_file.cache_clear()


@pytest.fixture
def ideas(registry, monkeypatch):
    """The parts of examples/plugformer-ideas, registered for one test."""
    from plugformer.registry.discovery import load_file
    from support import IDEAS

    monkeypatch.syspath_prepend(IDEAS.parents[1])
    load_file(IDEAS)


@pytest.fixture
def workplace(tmp_path, monkeypatch):
    """An empty current folder but for text.txt, with caches of its own."""
    from support.sweeps import TEXT

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PLUGFORMER_CACHE", str(tmp_path / "cache"))
    (tmp_path / "text.txt").write_text(TEXT)
    return tmp_path


@pytest.fixture
def no_plots(monkeypatch):
    """Reports leave out their plots, which take longer than the runs of a tiny sweep."""
    monkeypatch.setattr("plugformer.sweeps.reporting.formats.page.MOST_PLOTTED_GROUPS", 0)


@pytest.fixture(autouse=True)
def no_figure_files(request, monkeypatch):
    """Reports draw their plots in the page. Writing each again as PDF and SVG takes four times as long."""
    if not request.node.get_closest_marker("writes_figures"):
        monkeypatch.setattr("plugformer.sweeps.reporting.plots.figures.Plot.write", lambda plot, folder, prefix: None)


@pytest.fixture(params=["in process", pytest.param("pool", marks=pytest.mark.slow)])
def each_executor(request, monkeypatch):
    """Has a sweep run one at a time, and then two at a time, whatever cores the machine has."""
    from plugformer.sweeps.running.resources import Resources

    at_once = 2 if request.param == "pool" else 1
    monkeypatch.setattr(Resources, "filled_by", lambda demands, cores: Resources(1, at_once))
