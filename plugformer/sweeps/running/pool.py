"""Running cells side by side on one machine, in worker processes that each take one cell after another."""

import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import torch
from hydra.core.utils import env_override

from plugformer.registry.errors import ConfigError
from plugformer.sweeps.running.cells import Cell
from plugformer.sweeps.running.worker import Worker
from plugformer.training.setup.task import create_task
from plugformer.training.signals import Signals

SECONDS_BETWEEN_CHECKS = 0.1


def start_method() -> str | None:
    """How to start workers that compute what this process would: "fork", "spawn", or None if neither will do.

    A fork has all that the caller imported, registered or patched, but is safe only on Linux and without CUDA. A
    spawned process has none of that, so it serves only the command line.
    """
    if multiprocessing.current_process().daemon:  # a daemon may not have children
        return None
    if sys.platform == "linux" and not torch.cuda.device_count():
        return "fork"
    module = getattr(sys.modules["__main__"].__spec__, "name", None)
    return "spawn" if module == "plugformer.__main__" or Path(sys.argv[0]).stem == "plugformer" else None


class PoolExecutor:
    """It keeps a pipe to each worker. `concurrent.futures` would stop every run when one worker dies."""

    def __init__(self, environment: dict[str, str], print_lock: AbstractContextManager[Any]) -> None:
        """`print_lock` is held while a worker starts, so that no other thread is forked in the middle of a line."""
        self.environment = environment | {"TOKENIZERS_PARALLELISM": "false"}
        self.print_lock = print_lock
        self.context: Any = multiprocessing.get_context(start_method())
        self.processes: dict[Connection, BaseProcess] = {}
        self.busy: dict[Connection, int] = {}
        """The index of the cell that each busy worker is running."""

    def run(self, cells: Mapping[int, Cell], worker: Worker) -> dict[int, str]:
        """A signal stops the workers, and takes effect in this process once they have saved their runs."""
        waiting, died = deque(cells), {}
        with Signals() as signals:
            try:
                while (waiting or self.busy) and not signals.received:
                    while waiting and len(self.busy) < worker.resources.at_once:
                        index = waiting.popleft()
                        self._submit(index, cells[index], worker)
                    died.update(self._collect())
            finally:
                self._stop_workers()
        return died

    def _submit(self, index: int, cell: Cell, worker: Worker) -> None:
        idle = [pipe for pipe in self.processes if pipe not in self.busy]
        pipe = idle[0] if idle else self._start_worker(worker)
        self.busy[pipe] = index
        with suppress(OSError):  # `_collect` notices a worker that has died
            pipe.send((index, cell))

    def _collect(self) -> dict[int, str]:
        """Wait briefly for cells to end. Returns those whose worker died, each with the reason."""
        died = {}
        ready = wait(list(self.busy), SECONDS_BETWEEN_CHECKS)
        for pipe in [pipe for pipe in self.busy if pipe in ready]:
            index = self.busy.pop(pipe)
            try:
                pipe.recv()
            except (EOFError, OSError):
                process = self.processes.pop(pipe)
                process.join()
                pipe.close()
                code = process.exitcode or 0
                how = f"on signal {-code}" if code < 0 else f"with status {code}"
                died[index] = f"Its process ended early, {how}."
        return died

    def _start_worker(self, worker: Worker) -> Connection:
        pipe, workers_end = multiprocessing.Pipe()
        process = self.context.Process(target=_serve, args=(worker, workers_end))

        def start() -> None:
            # Ctrl-C would otherwise print a traceback from a worker that is still importing.
            if hasattr(signal, "pthread_sigmask"):
                signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
            process.start()

        # A fork of a thread that has used OpenMP would wait for ever for OpenMP's threads, so a new thread forks.
        starter = threading.Thread(target=start)
        with self.print_lock, env_override(self.environment):
            starter.start()
            starter.join()
        workers_end.close()
        if process.pid is None:
            raise ConfigError("A worker could not be started. Add hydra/launcher=basic to run one at a time.")
        self.processes[pipe] = process
        return pipe

    def _stop_workers(self) -> None:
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
    """A worker process's main loop: run each cell that arrives, until None does."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C, and then sends SIGTERM
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    create_task.cache_clear()  # a task may hold open files, whose read position forks would share
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    with suppress(EOFError, BrokenPipeError, KeyboardInterrupt):
        while (task := pipe.recv()) is not None:
            worker.run(*task)
            pipe.send(None)


def _exit_with_parent() -> None:
    """If the sweep is killed, its workers save their runs and end too."""
    if (parent := multiprocessing.parent_process()) is not None:
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)
