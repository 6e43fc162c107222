"""What runs in each process that `launcher.py` starts, and the messages that it sends back."""

import logging
import os
import pickle
import shutil
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

import cloudpickle
import torch
import torch.distributed as dist
from filelock import FileLock

from plugformer.training.devices.hardware import Hardware
from plugformer.training.devices.parallel import Ranks
from plugformer.training.launching.parcel import unpack

ASSIGNMENT, LAUNCHER_LOCK, RENDEZVOUS = "assignment", "launcher.lock", "rendezvous"
"""Files in the private folder through which a launcher and its ranks talk."""

Work = Callable[[Callable[[int, float], None]], object]
"""Is given a function to tell of its progress: the number of steps done, and the recent loss."""


@dataclass(frozen=True)
class Assignment:
    work: Work
    ranks: Ranks
    hardware: Hardware
    threads: int


@dataclass(frozen=True)
class Progress:
    done: int
    loss: float


@dataclass(frozen=True)
class Warned:
    text: str
    source: tuple[type[Warning], str, int] | None = None
    """The category, file and line of a warning that was raised. None for one that plugformer logged."""


@dataclass(frozen=True)
class Ended:
    rank: int
    error: BaseException | None = None


Message = Progress | Warned | Ended


class Mailbox:
    """A file for each message, so that a rank which is killed leaves no half of one, and none waits for a reader."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._numbers = folder, count()

    def send(self, message: Message) -> None:
        path = self.folder / f"{next(self._numbers):012}-{os.getpid()}.partial"
        path.write_bytes(cloudpickle.dumps(message))
        path.rename(path.with_suffix(".message"))

    def receive(self) -> list[Message]:
        """Each rank's in the order in which it sent them."""
        messages = []
        for path in sorted(self.folder.glob("*.message")):
            messages.append(pickle.loads(path.read_bytes()))
            path.unlink()
        return messages


def main() -> None:
    folder, rank = Path(sys.argv[1]), int(os.environ["RANK"])
    mailbox, orphaned = Mailbox(folder), threading.Event()
    threading.Thread(target=_stop_with_launcher, args=(folder, orphaned), daemon=True).start()
    _forward_warnings(mailbox)
    with ExitStack() as stack:
        try:
            assigned: Assignment = unpack((folder / ASSIGNMENT).read_bytes())
            torch.set_num_threads(assigned.threads)
            ranks = replace(assigned.ranks, rank=rank, planned=False)
            # They meet through a file. PyTorch's TCP store would listen on every network interface.
            store = dist.FileStore(str(folder / RENDEZVOUS), ranks.size)  # type: ignore[attr-defined]
            stack.enter_context(ranks.joined(assigned.hardware, store))
            assigned.work(lambda done, loss: mailbox.send(Progress(done, loss)) if ranks.leads else None)
        except BaseException as error:
            mailbox.send(Ended(rank, _sendable(error, rank)))  # before leaving the group, which may wait for the others
        else:
            mailbox.send(Ended(rank))
    if orphaned.is_set() and rank == 0:
        shutil.rmtree(folder, ignore_errors=True)


def _stop_with_launcher(folder: Path, orphaned: threading.Event) -> None:
    """If the launcher is killed, its lock comes free. The run then saves itself and ends."""
    with FileLock(folder / LAUNCHER_LOCK).acquire(poll_interval=0.25):
        orphaned.set()
    os.kill(os.getpid(), signal.SIGTERM)


def _forward_warnings(mailbox: Mailbox) -> None:
    """Every rank has the same warnings, and the launcher shows each once."""

    def raised(message: Warning | str, category: type[Warning], filename: str, lineno: int, *rest: Any) -> None:
        mailbox.send(Warned(str(message), (category, filename, lineno)))

    class Logged(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            mailbox.send(Warned(record.getMessage()))

    warnings.showwarning = raised  # type: ignore[assignment]
    log = logging.getLogger("plugformer")
    log.addHandler(Logged(logging.WARNING))
    log.propagate = False


def _sendable(error: BaseException, rank: int) -> BaseException:
    """A copy of the error, with its traceback as a note. Not every exception can be pickled and read back."""
    try:
        copy: BaseException = pickle.loads(cloudpickle.dumps(error))
    except Exception:
        copy = RuntimeError(f"{type(error).__name__}: {error}")
    copy.add_note(f"\nIt was raised in rank {rank}:\n{''.join(traceback.format_exception(error))}".rstrip())
    return copy
