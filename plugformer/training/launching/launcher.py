"""Starting a run's ranks on this machine with PyTorch's elastic launcher, and starting them again if one is lost.

It uses the part of that launcher which starts and ends processes, and not torchrun's agent. The agent would also
restart a run that raised an error, kill ranks that need over 30 s to save, and listen on every network interface.
"""

import logging
import os
import signal
import socket
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from subprocess import Popen
from tempfile import TemporaryDirectory
from typing import Any, cast

from filelock import FileLock
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, Std, SubprocessContext, start_processes

from plugformer.identity.parts import parts_of_run
from plugformer.registry.errors import ConfigError, PlugformerError
from plugformer.training.devices.parallel import is_lost_peer
from plugformer.training.job import Job
from plugformer.training.launching import rank_process
from plugformer.training.launching.parcel import pack
from plugformer.training.launching.patches import LoadedCode
from plugformer.training.launching.rank_process import (
    ASSIGNMENT,
    LAUNCHER_LOCK,
    Assignment,
    Ended,
    Mailbox,
    Progress,
    Warned,
    Work,
)
from plugformer.training.signals import Signals

MOST_RESTARTS = 3
SECONDS_BETWEEN_CHECKS = 0.1
SECONDS_TO_UNWIND = 10
"""What the other ranks are given once one has failed. Gloo tells them at once, but NCCL would let them wait."""
VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"
KILL = getattr(signal, "SIGKILL", signal.SIGTERM)  # on Windows, SIGTERM cannot be caught either

log = logging.getLogger("plugformer")


class RankLost(PlugformerError):
    """A rank's process ended without a word, as when it is killed."""


@dataclass(frozen=True)
class ExpectedJob:
    """A rank prepares its job anew, which must come out as the launcher's did."""

    fingerprint: str
    code: LoadedCode

    @classmethod
    def of(cls, job: Job) -> "ExpectedJob":
        parts = parts_of_run(job.blueprint.spec, job.run, job.task.tokenizer, job.config.registry)
        return cls(job.fingerprint, LoadedCode.here().of_parts(entry for entry, _ in parts))

    def refuse_another(self, job: Job) -> None:
        if (changed := self.code.first_difference()) is not None:
            raise ConfigError(
                f"devices={job.run.devices} trains in new processes, which would lack this one's change to {changed}. "
                "Make the change in a plugin's file, which each of them loads, or start your script with torchrun."
            )
        if job.fingerprint != self.fingerprint:
            raise ConfigError("Its config, data or code has changed since the run began. Run the command again.")


class Launcher:
    def __init__(
        self,
        job: Job,
        folder: Path,
        threads: int,
        gpus: Sequence[int] = (),
        watch: Callable[[int, float], None] | None = None,
        warned: Iterable[str] = (),
    ) -> None:
        """`threads` are each rank's, and `gpus` by default the first ones. `watch` and `warned` are as in `train`."""
        job.ranks.refuse_beyond_this_machine(job.hardware)
        self.job, self.folder, self.threads, self.gpus, self.watch = job, folder, threads, gpus, watch
        self.shown = {note.removeprefix("Warning: ") for note in warned}

    def run(self, work: Work) -> None:
        """Call `work` in every rank, and raise what it raises. It must resume the run if it is called again.

        A signal stops the ranks, and takes effect in this process once they have saved the run.
        """
        try:
            assignment = pack(Assignment(work, self.job.ranks, self.job.hardware, self.threads))
        except Exception as error:
            raise ConfigError(
                f"devices={self.job.run.devices} trains in new processes, and a registered class cannot be sent to "
                f"them: {error}. Put it in a file, and load that as a plugin."
            ) from error
        with Signals() as signals:
            for restarts in range(MOST_RESTARTS + 1):
                if signals.received or (lost := self._attempt(assignment, signals)) is None:
                    return
                if restarts < MOST_RESTARTS:
                    log.warning("%s. The run in %s goes on from its last save.", lost, self.folder)
            raise RankLost(f"{lost}, and the run had been restarted {MOST_RESTARTS} times. Did memory run out?")

    def _attempt(self, assignment: bytes, signals: Signals) -> str | None:
        """Start the ranks once, and wait for them. If one was lost, say which and how."""
        with TemporaryDirectory(prefix="plugformer-ranks-", ignore_cleanup_errors=True) as name:
            (scratch := Path(name)).joinpath(ASSIGNMENT).write_bytes(assignment)
            with FileLock(scratch / LAUNCHER_LOCK), _started(scratch, self._environments()) as processes:
                errors, lost = self._wait(processes, Mailbox(scratch), signals)
        stops = [error for error in errors if _is_stop(error)]
        if own := [error for error in errors if not (_is_stop(error) or is_lost_peer(error))]:
            raise own[0]
        if signals.received:
            return None
        if errors and lost is None:
            raise (stops or errors)[0]
        return lost

    def _wait(
        self, processes: Sequence["Popen[Any]"], mailbox: Mailbox, signals: Signals
    ) -> tuple[list[BaseException], str | None]:
        """Returns what the ranks raised, and how the first was lost, if any was. Ranks that save have no time limit."""
        endings: dict[int, BaseException | None] = {}
        lost, deadline, told = None, None, False
        while True:
            codes = [process.poll() for process in processes]  # first, so that all which an ended rank sent is read
            for message in mailbox.receive():
                if isinstance(message, Ended):
                    endings[message.rank] = message.error
                else:
                    self._show(message)
            errors = [error for error in endings.values() if error is not None]
            for rank, code in enumerate(codes):
                if lost is None and code is not None and rank not in endings:
                    lost = f"Rank {rank} ended early, " + (f"on signal {-code}" if code < 0 else f"with status {code}")
            if deadline is None and (lost or not all(map(_is_stop, errors))):
                deadline = time.monotonic() + SECONDS_TO_UNWIND
            if None not in codes or (deadline is not None and time.monotonic() > deadline):
                return errors, lost
            if signals.received and not told:
                told = True
                for process in processes:
                    process.terminate()
            time.sleep(SECONDS_BETWEEN_CHECKS)

    def _show(self, message: Progress | Warned) -> None:
        if isinstance(message, Progress):
            if self.watch is not None:
                self.watch(message.done, message.loss)
        elif message.text not in self.shown:
            self.shown.add(message.text)
            if message.source is None:
                log.warning("%s", message.text)
            else:
                warnings.warn_explicit(message.text, *message.source)

    def _environments(self) -> dict[int, dict[str, str]]:
        """What each rank has besides this process's own environment."""
        size = self.job.ranks.size
        shared = {
            "WORLD_SIZE": str(size),
            "LOCAL_WORLD_SIZE": str(size),
            "OMP_NUM_THREADS": str(self.threads),
            "PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path),
            # DDP would advise each rank's user to stop looking for unused parameters, which is not theirs to choose.
            "TORCH_CPP_LOG_LEVEL": os.environ.get("TORCH_CPP_LOG_LEVEL", "ERROR"),
            **loopback_environment(),
        }
        if self.gpus:
            visible = os.environ[VISIBLE_GPUS].split(",") if VISIBLE_GPUS in os.environ else None
            shared[VISIBLE_GPUS] = ",".join(str(gpu) if visible is None else visible[gpu] for gpu in self.gpus)
        return {rank: shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(size)}


def loopback_environment() -> dict[str, str]:
    """The variables that keep Gloo and NCCL from listening to other machines."""
    names = [name for _, name in socket.if_nameindex() if name in ("lo", "lo0")]
    return {f"{library}_SOCKET_IFNAME": name for library in ("GLOO", "NCCL") for name in names}


@contextmanager
def _started(scratch: Path, environments: dict[int, dict[str, str]]) -> Iterator[list["Popen[Any]"]]:
    """The ranks' processes, none of which outlives this. What they print is copied to this process's own streams."""
    # They do not import the caller's script, which therefore needs no `if __name__ == "__main__"`.
    arguments = ("-P", "-u", "-c", f"import {rank_process.__name__} as rank; rank.main()", str(scratch))
    logs = DefaultLogsSpecs(str(scratch), tee=Std.ALL)
    ranks = dict.fromkeys(environments, arguments)
    with _quiet_elastic(), ThreadPoolExecutor(1) as thread:  # on the main thread, it would take over the signals
        starting = thread.submit(
            start_processes, "rank", sys.executable, ranks, environments, logs, dict.fromkeys(ranks, "")
        )
        context = cast(SubprocessContext, starting.result())
    try:
        yield [handler.proc for handler in context.subprocess_handlers.values()]
    finally:
        with _quiet_elastic():
            context.close(KILL)
            context.subprocess_handlers.clear()


@contextmanager
def _quiet_elastic() -> Iterator[None]:
    """It would warn of each signal that it sends and of those that it leaves to us. It also leaves its logs open."""
    elastic = logging.getLogger(SubprocessContext.__module__)
    level = elastic.level
    elastic.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore", category=ResourceWarning):
            yield
    finally:
        elastic.setLevel(level)


def _is_stop(error: BaseException) -> bool:
    """Whether it is how a run ends that was asked to, once it has been saved."""
    return isinstance(error, KeyboardInterrupt | SystemExit)
