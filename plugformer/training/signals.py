"""Holding SIGINT and SIGTERM back until a run has been saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Stop(BaseException):
    """Breaks off work that changes no weight."""


class Signals:
    def __init__(self) -> None:
        self.received = 0
        self._prompt = False
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> "Signals":
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._hear) for number in SIGNALS}
        return self

    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        """End as the signal would have ended the process."""
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if self.received and kind is None:
            raise KeyboardInterrupt if self.received == signal.SIGINT else SystemExit(128 + self.received)

    @contextmanager
    def promptly(self, enabled: bool) -> Iterator[None]:
        """Within this, a signal raises Stop at once."""
        self._prompt = enabled
        try:
            yield
        finally:
            self._prompt = False

    def _hear(self, number: int, frame: object) -> None:
        self.received = self.received or number
        if self._prompt:
            self._prompt = False
            raise Stop
