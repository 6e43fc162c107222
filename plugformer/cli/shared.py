"""What the commands that take overrides have in common."""

import sys
from argparse import ArgumentParser, Namespace

from rich.console import Console

from plugformer.composition.config import Config
from plugformer.registry.errors import ConfigError
from plugformer.sweeps.designing.grid import Grid

PIPED_WIDTH = 160


def add_overrides(parser: ArgumentParser, *, multirun: bool = True) -> None:
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="overrides, in Hydra's grammar")
    if multirun:
        parser.add_argument("--multirun", "-m", action="store_true", help="run each combination of listed values")
    parser.add_argument("--cfg", "-c", choices=["job"], help="print the composed config, and run nothing")


def configs(args: Namespace) -> list[tuple[str, Config]]:
    """The one config that the overrides give or, with -m, each one with what sets it apart."""
    if not getattr(args, "multirun", False):
        return [("", args.workspace.configure(args.overrides))]
    grid = Grid.of(args.overrides, args.workspace)
    return [(" ".join(arm), args.workspace.configure([*grid.fixed, *arm])) for arm in grid.arms]


def refuse_hydra_keys(args: Namespace, where: str) -> None:
    """They set up Hydra's launchers and folders, which only sweeps of training runs use."""
    for text in args.overrides:
        if text.lstrip("+~").startswith(("hydra.", "hydra/")) and "searchpath" not in text:
            raise ConfigError(f"{text} would do nothing in {where}. Leave it out; out=FOLDER says where a run goes.")


def console(*, stderr: bool = False) -> Console:
    """Prints users' text as text: brackets are not markup, and colons are not emoji."""
    width = None if (sys.stderr if stderr else sys.stdout).isatty() else PIPED_WIDTH
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, width=width)
