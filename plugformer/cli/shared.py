"""What the commands that take overrides have in common."""

from argparse import ArgumentParser, Namespace
from typing import Any

from rich.console import Console

from plugformer.composition.config import Config
from plugformer.workflows import session


def add_overrides(parser: ArgumentParser, *, multirun: bool = True) -> None:
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="overrides, in Hydra's grammar")
    if multirun:
        parser.add_argument("--multirun", "-m", action="store_true", help="run each combination of listed values")
    parser.add_argument("--cfg", "-c", choices=["job"], help="print the composed config, and run nothing")
    parser.add_argument("--resolve", action="store_true", help="with --cfg, which always resolves ${...}")


def configs(args: Namespace) -> list[tuple[str, Config]]:
    return session.configs(args.overrides, args.workspace, getattr(args, "multirun", False))


def workspace_keywords(args: Namespace) -> dict[str, Any]:
    """The shared flags, as `plugformer.train` and the like take them."""
    workspace = args.workspace
    return {"config_dirs": workspace.folders, "plugins": workspace.plugins, "config_name": workspace.config_name}


def console(*, stderr: bool = False) -> Console:
    return session.Terminal().console(stderr=stderr)
