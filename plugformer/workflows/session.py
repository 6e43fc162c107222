"""What the workflows share: printing, reading their overrides, and leaving the caller's process as they found it."""

import os
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch
from rich.console import Console

from plugformer.components.seeds import stream
from plugformer.composition.config import Config
from plugformer.composition.workspace import Workspace
from plugformer.identity.code import holding_code
from plugformer.registry.discovery import installed, reload_edited
from plugformer.registry.errors import ConfigError
from plugformer.sweeps.designing.grid import Grid
from plugformer.training.job import forget_inputs
from plugformer.utils.output import surviving_closed_output

PIPED_WIDTH = 160

_workflow_lock = threading.RLock()
"""PyTorch's generator belongs to the whole process, so runs in two threads would draw each other's dropout."""
_depth = 0
"""How many workflows are under way, one inside another."""


def _reset_lock() -> None:
    """A sweep forks its workers while it holds the lock, and a callback there may start a workflow of its own."""
    global _workflow_lock
    _workflow_lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_lock)


class MultirunAsked(ConfigError):
    """A function that gives one result was told `hydra.mode=MULTIRUN`."""


@dataclass(frozen=True)
class Terminal:
    """`say` prints to stdout and `note` to stderr, unless it is `quiet`."""

    quiet: bool = False

    def say(self, text: str) -> None:
        if not self.quiet:
            print(text, flush=True)

    def note(self, text: str) -> None:
        if not self.quiet:
            print(text, file=sys.stderr)

    def notes(self, texts: Iterable[str | None]) -> None:
        """Print each distinct note once."""
        for text in dict.fromkeys(texts):
            if text:
                self.note(text)

    def console(self, *, stderr: bool = False) -> Console:
        """Prints users' text as text: brackets are not markup, and colons are not emoji."""
        width = None if (sys.stderr if stderr else sys.stdout).isatty() else PIPED_WIDTH
        return Console(stderr=stderr, markup=False, emoji=False, highlight=False, width=width, quiet=self.quiet)


@contextmanager
def isolated() -> Iterator[None]:
    """Run a workflow on freshly read inputs, and then restore PyTorch's threads, the random state and grad mode.

    It goes on if its terminal or pipe closes.
    """
    with (
        _workflow_lock,
        stream("workflow"),
        torch.inference_mode(False),
        torch.enable_grad(),
        surviving_closed_output(),
        _fresh_inputs(),
    ):
        threads = torch.get_num_threads()
        try:
            yield
        finally:
            torch.set_num_threads(threads)


@contextmanager
def _fresh_inputs() -> Iterator[None]:
    """Files and classes may have changed since the last call. A workflow that a run starts keeps that run's code."""
    global _depth
    forget_inputs()
    with ExitStack() as stack:
        if not _depth:
            reload_edited()
            stack.enter_context(holding_code(installed()))
        _depth += 1
        try:
            yield
        finally:
            _depth -= 1


def configs(overrides: Sequence[str], workspace: Workspace, multirun: bool) -> list[tuple[str, Config]]:
    """The one config that the overrides give or, in a multirun, each one with what sets it apart."""
    if not (multirun or workspace.asks_for_multirun(overrides)):
        return [("", workspace.configure(overrides))]
    grid = Grid.of(overrides, workspace)
    return [(" ".join(arm), workspace.configure([*grid.fixed, *arm])) for arm in grid.arms]


def refuse_hydra_keys(overrides: Sequence[str], where: str, *allowed: str) -> None:
    """They set up Hydra's launchers and folders, which only sweeps of training runs use."""
    for text in overrides:
        key = text.lstrip("+~").partition("=")[0]
        if key.startswith(("hydra.", "hydra/")) and key not in ("hydra.searchpath", "hydra.mode", *allowed):
            raise ConfigError(f"{text} would do nothing in {where}. Leave it out; out=FOLDER says where a run goes.")


def refuse_multirun(overrides: Sequence[str], workspace: Workspace, function: str, instead: str) -> None:
    if workspace.asks_for_multirun(overrides):
        raise MultirunAsked(f"hydra.mode=MULTIRUN asks for several results, and {function} gives one. {instead}")
