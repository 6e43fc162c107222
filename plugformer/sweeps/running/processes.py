"""Starting a process that computes what this one would: a fork where that is safe, and else a new interpreter.

A new interpreter never imports the caller's script, which may have no `__main__` guard or be a notebook. What it needs
of that comes in a parcel, from `training/launching/parcel.py`.
"""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from types import ModuleType
from typing import Any

import torch

from plugformer.registry.errors import ConfigError


def start_method() -> str | None:
    """Either "fork" or "spawn", or None if this process may have no children.

    A fork has all that the caller imported, registered or patched, but is safe only on Linux and without CUDA.
    """
    if multiprocessing.current_process().daemon:
        return None
    return "fork" if sys.platform == "linux" and not torch.cuda.device_count() else "spawn"


def start_process(target: Callable[..., None], *arguments: Any) -> tuple[BaseProcess, Connection]:
    """Call `target(pipe, *arguments)` in a child process. Returns that, and the other end of the pipe."""
    pipe, childs_end = multiprocessing.Pipe()
    method = start_method()
    context: Any = multiprocessing.get_context(method)
    process = context.Process(target=_as_child, args=(target, childs_end, *arguments))

    def start() -> None:
        # Ctrl-C would otherwise print a traceback from a child that is still importing.
        if hasattr(signal, "pthread_sigmask"):
            signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        with ExitStack() as stack:
            if method == "spawn":
                stack.enter_context(_main_module_hidden())
            process.start()

    # A fork of a thread that has used OpenMP would wait for ever for OpenMP's threads, so a new thread forks.
    starter = threading.Thread(target=start)
    starter.start()
    starter.join()
    childs_end.close()
    if process.pid is None:
        raise ConfigError("A worker could not be started. Add hydra/launcher=basic to run one at a time.")
    return process, pipe


@contextmanager
def _main_module_hidden() -> Iterator[None]:
    """`multiprocessing` has a spawned process run whichever script it finds under this name."""
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


def _as_child(target: Callable[..., None], *arguments: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C, and then sends SIGTERM
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    with suppress(EOFError, ConnectionError, KeyboardInterrupt):
        target(*arguments)


def _exit_with_parent() -> None:
    """If the sweep is killed, its workers save their runs and end too."""
    if (parent := multiprocessing.parent_process()) is not None:
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)
