"""plugformer train"""

from argparse import ArgumentParser, Namespace

from plugformer.cli.shared import add_overrides, workspace_keywords
from plugformer.workflows.multirun import multirun
from plugformer.workflows.training import train


def add_arguments(parser: ArgumentParser) -> None:
    add_overrides(parser)


def run(args: Namespace) -> int:
    keywords = workspace_keywords(args)
    many = args.multirun or args.workspace.asks_for_multirun(args.overrides)
    runs = multirun(*args.overrides, **keywords) if many else [train(*args.overrides, **keywords)]
    return 0 if all(each.status == "completed" for each in runs) else 1
