from pathlib import Path

import pytest
import torch

from plugformer.registry.discovery import installed, load_file
from support.sweeps import PLUGIN, TEXT, TINY, report


def as_a_new_process():
    installed.cache_clear()
    load_file.cache_clear()


@pytest.fixture
def command(cli, no_plots):
    """The command line in a folder with text.txt and gain.py, drawing no plots and keeping its plugins to itself."""
    Path("text.txt").write_text(TEXT)
    Path("gain.py").write_text(PLUGIN)
    threads = torch.get_num_threads()

    def run(*arguments, status=0):
        if "--plugin" in arguments:
            as_a_new_process()
        try:
            return cli(*arguments, status=status)
        finally:
            if "--plugin" in arguments:
                as_a_new_process()

    yield run
    torch.set_num_threads(threads)


@pytest.fixture
def ablate(command):
    """Runs a tiny ablation into out/, and returns its arms."""

    def run(*arguments, status=0):
        command("ablate", *TINY, "out=out", *arguments, status=status)
        return report()["arms"]

    return run


@pytest.fixture
def refusal(command):
    """The message with which a tiny ablation is refused, before it writes anything."""

    def run(*arguments):
        message = command("ablate", *TINY, "out=out", *arguments, status=2).err
        assert not Path("out").exists()
        return message

    return run


@pytest.fixture
def experiment(command):
    """Writes an experiment, and returns the arguments that choose it."""

    def write(text):
        Path("conf/experiment").mkdir(parents=True, exist_ok=True)
        Path("conf/experiment/mine.yaml").write_text(f"# @package _global_\n{text}", encoding="utf-8")
        return "--config-dir", "conf", "experiment=mine"

    return write
