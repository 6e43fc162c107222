"""Runs side by side on one machine, in worker processes that each take one run after another."""

import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from contextlib import AbstractContextManager, suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from plugformer.registry.errors import ConfigError
from plugformer.sweeps.running.worker import Cell, Worker, record_failure
from plugformer.training.setup.task import create_task
from plugformer.training.signals import Signals

SECONDS_BETWEEN_CHECKS = 0.1


def start_method() -> str | None:
    """How workers can be started from this process so that they compute what it would; None if they cannot.

    A fork has all that the caller imported, registered or patched, but is safe only on Linux and without CUDA. A new
    process has none of that, so it serves the command line alone.
    """
    if multiprocessing.current_process().daemon:  # which may have no children
        return None
    if sys.platform == "linux" and not torch.cuda.device_count():
        return "fork"
    module = getattr(sys.modules["__main__"].__spec__, "name", None)
    return "spawn" if module == "plugformer.__main__" or Path(sys.argv[0]).stem == "plugformer" else None


class Pool:
    def __init__(self, worker: Worker, quiet: AbstractContextManager[Any]) -> None:
        """`quiet` keeps this process's other threads from printing while a worker starts."""
        self.worker, self.quiet = worker, quiet
        self.context: Any = multiprocessing.get_context(start_method())
        self.processes: dict[Connection, BaseProcess] = {}
        self.busy: dict[Connection, int] = {}
        """The run that each worker has in hand."""

    def run(self, cells: dict[int, Cell]) -> None:
        """A signal is passed on to the workers, and takes effect here once they have saved their runs."""
        with Signals() as signals:
            # A worker may be killed for the memory that its neighbours took, so its run gets a second try alone.
            for index in self._round(cells, signals):
                for ending in self._round({index: cells[index]}, signals).values():
                    record_failure(cells[index], reason := f"Its process ended early, {ending}.", {})
                    self.worker.progress_files.finish(index, reason)

    def _round(self, cells: dict[int, Cell], signals: Signals) -> dict[int, str]:
        """Try each cell once. Returns those whose worker died, and how."""
        waiting, lost, at_once = deque(cells), {}, self.worker.resources.at_once
        try:
            while (waiting or self.busy) and not signals.received:
                while waiting and len(self.busy) < at_once:
                    pipe = next((pipe for pipe in self.processes if pipe not in self.busy), None) or self._start()
                    self.busy[pipe] = index = waiting.popleft()
                    with suppress(OSError):  # a worker that has died is noticed below
                        pipe.send((index, cells[index]))
                ready = wait(list(self.busy), SECONDS_BETWEEN_CHECKS)
                for pipe in [pipe for pipe in self.busy if pipe in ready]:
                    index = self.busy.pop(pipe)
                    try:
                        pipe.recv()
                    except (EOFError, OSError):
                        lost[index] = self._ending(pipe)
        finally:
            self._stop()
        return lost

    def _start(self) -> Connection:
        pipe, far_end = multiprocessing.Pipe()
        process = self.context.Process(target=_serve, args=(self.worker, far_end))

        def start() -> None:
            if hasattr(signal, "pthread_sigmask"):  # Ctrl-C would end a worker that is still importing in a traceback
                signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
            process.start()

        # OpenMP ties its threads to the one that started them, and a fork of that one would wait for them for ever.
        starter = threading.Thread(target=start)
        with self.quiet, patch.dict(os.environ, TOKENIZERS_PARALLELISM="false"):
            starter.start()
            starter.join()
        far_end.close()
        if process.pid is None:
            raise ConfigError("A worker could not be started. Add hydra/launcher=basic to run one at a time.")
        self.processes[pipe] = process
        return pipe

    def _ending(self, pipe: Connection) -> str:
        (process := self.processes.pop(pipe)).join()
        pipe.close()
        code = process.exitcode or 0
        return f"on signal {-code}" if code < 0 else f"with status {code}"

    def _stop(self) -> None:
        for pipe, process in self.processes.items():
            if pipe in self.busy:
                process.terminate()  # its run saves itself first
            else:
                with suppress(OSError):
                    pipe.send(None)
        for pipe, process in self.processes.items():
            process.join()
            pipe.close()
        self.processes, self.busy = {}, {}


def _serve(worker: Worker, pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the sweep hears Ctrl-C, and then stops its workers
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    create_task.cache_clear()  # a task may hold open files, and forks would move each other's place in them
    threading.Thread(target=_follow_parent, daemon=True).start()
    with suppress(EOFError, BrokenPipeError, KeyboardInterrupt):
        while (task := pipe.recv()) is not None:
            worker.run(*task)
            pipe.send(None)


def _follow_parent() -> None:
    """If the sweep is killed, its workers save their runs and end too."""
    if (parent := multiprocessing.parent_process()) is not None:
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)
