"""plugformer train"""

from argparse import ArgumentParser, Namespace
from contextlib import suppress

from plugformer.cli.shared import add_overrides, workspace_keywords
from plugformer.workflows.session import MultirunAsked
from plugformer.workflows.training import Run, train


def add_arguments(parser: ArgumentParser) -> None:
    add_overrides(parser)


def run(args: Namespace) -> int:
    keywords = workspace_keywords(args)
    if not args.multirun:
        with suppress(MultirunAsked):  # a YAML file may set hydra.mode=MULTIRUN, which `train` finds out
            return _status([train(*args.overrides, **keywords)])
    from plugformer.workflows.multirun import multirun  # a single run need not wait for SciPy to import

    return _status(multirun(*args.overrides, **keywords))


def _status(runs: list[Run]) -> int:
    return 0 if all(each.status == "completed" for each in runs) else 1
