"""One case of a device's check, and running it so that whatever goes wrong becomes its outcome."""

import traceback
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

from plugformer.components.seeds import derive
from plugformer.conformance.check import LawBroken
from plugformer.conformance.comparison import Violation
from plugformer.conformance.subject import Subject
from plugformer.registry.discovery import installed
from plugformer.training.devices.hardware import Hardware


@dataclass(frozen=True)
class Mode:
    """A precision. A half precision is reached by casting the weights, or by autocast over float32 weights."""

    hardware: Hardware
    autocast: bool = False

    def __str__(self) -> str:
        return f"{self.hardware.precision} autocast" if self.autocast else self.hardware.precision

    def subject(self, overrides: Sequence[str], length: int) -> Subject:
        device, dtype = self.hardware.device, self.hardware.dtype
        if self.autocast:
            return Subject(overrides, installed(), device, torch.float32, autocast=dtype, min_length=length)
        return Subject(overrides, installed(), device, dtype, tf32=self.hardware.tf32, min_length=length)


@dataclass
class Outcome:
    index: int
    """The case's place in the plan."""
    kernels: set[str] = field(default_factory=set)
    margin: float = 0.0
    """The largest error, as a share of what is allowed."""
    warnings: list[str] = field(default_factory=list)
    skipped: str | None = None
    failure: str | None = None
    fatal: bool = False
    """Whether the process can no longer use the device, as after an illegal memory access."""


@dataclass(frozen=True)
class Case:
    section: str
    name: str
    mode: Mode
    test: Callable[[Mode, Outcome], None]
    """Raises on a failure, and notes the rest in the outcome as it goes."""
    compiles: int = 0
    """How many FlexAttention kernels it may compile on a GPU."""

    @property
    def group(self) -> str:
        return f"{self.section}, {self.mode}"

    def run(self, index: int) -> Outcome:
        outcome, hardware = Outcome(index), self.mode.hardware
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            warnings.simplefilter("ignore", DeprecationWarning)
            try:
                hardware.seed(derive(self.name))  # so that a case run alone gets the same inputs
                with hardware.in_force():
                    self.test(self.mode, outcome)
                hardware.synchronise()  # or a kernel's fault would be blamed on the next case
            except Exception as error:
                outcome.failure, outcome.fatal = _described(error), not _responds(hardware)
        outcome.warnings = list(dict.fromkeys(str(warning.message) for warning in caught))
        return outcome


def _described(error: Exception) -> str:
    if isinstance(error, Violation | LawBroken):
        return str(error)
    frames = [(frame.f_globals.get("__name__", ""), line) for frame, line in traceback.walk_tb(error.__traceback__)]
    module, line = [frame for frame in frames if frame[0].partition(".")[0] != "torch"][-1]
    return f"{type(error).__name__} in {module}, line {line}: {error}"


def _responds(hardware: Hardware) -> bool:
    try:
        return bool(torch.ones(2, device=hardware.device).sum() == 2)
    except RuntimeError:
        return False
