"""One law on one composition, and the report when it fails."""

import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import torch

from plugformer.components.seeds import stream
from plugformer.conformance.comparison import Comparison, Violation, unexplained
from plugformer.conformance.subject import SHORT, Subject
from plugformer.registry.errors import BackendError, PlugformerError


class LawBroken(PlugformerError, AssertionError):
    def __init__(self, law: "Law", message: str) -> None:
        super().__init__(message)
        self.law = law


@dataclass(frozen=True)
class Law:
    name: str
    statement: str
    likely_cause: str
    test: Callable[[Subject, int], None]
    """Raises if the law fails on inputs of the given length."""
    number: int | None = None
    """Its number among the seven; None for a law of one kind."""
    shrinks: bool = True
    sized: bool = True
    """False if it builds no model whose windows the length should fill."""

    def __str__(self) -> str:
        return self.name if self.number is None else f"law {self.number} ({self.name})"


def law(
    name: str, statement: str, likely_cause: str, number: int | None = None, shrinks: bool = True, sized: bool = True
) -> Callable[[Callable[[Subject, int], None]], Law]:
    return lambda test: Law(name, statement, likely_cause, test, number, shrinks, sized)


@law(
    "running",
    "The model can be built and called.",
    "If the error is not in your own file, a part has probably returned the wrong shape or type.",
    shrinks=False,
)
def running(subject: Subject, length: int) -> None:
    subject.attempt(inputs := subject.inputs(1, length))
    subject.model(**inputs)


@dataclass(frozen=True)
class Check:
    """Call it. It raises `LawBroken`, which is an AssertionError, unless the law holds."""

    law: Law
    subject: Subject

    def __str__(self) -> str:
        return f"{self.law.name}: {' '.join(self.subject.overrides)}"

    def __call__(self) -> None:
        __tracebackhide__ = True
        if (failure := self._failure(None)) is None:
            return
        if self.law.number is not None and not isinstance(failure[0], Violation):
            Check(running, self.subject)()  # a model that cannot run at all says nothing about this law
        if self.law.shrinks:
            with suppress(Exception):  # a model that cannot be built has no smaller input
                lengths = [*range(1, SHORT), *(SHORT << n for n in range(8) if SHORT << n < self.subject.length)]
                failure = next(filter(None, map(self._failure, lengths)), failure)
        error, trying = failure
        raise LawBroken(
            self.law,
            f"{self.law} is broken: {self.law.statement}\n"
            f"  composition:    {' '.join(self.subject.overrides)}\n"
            f"  smallest input: {trying or 'any'}\n"
            f"  found:          {_described(error)}\n"
            f"  likely cause:   {self.law.likely_cause}",
        ) from (None if isinstance(error, Violation) else error)

    def _failure(self, length: int | None) -> tuple[Exception, str] | None:
        subject = self.subject
        found, error = self._run(subject, length)
        miss = next((comparison for comparison in found if not comparison.holds), None)
        if miss is not None and error is None and subject.dtype != torch.float64:
            miss = unexplained(found, self._run(subject.in_float64, length)[0])
        if miss is not None:
            return Violation(str(miss)), miss.input
        return None if error is None else (error, subject.trying)

    def _run(self, subject: Subject, length: int | None) -> tuple[list[Comparison], Exception | None]:
        subject.trying, subject.comparisons = "", []
        try:
            with stream("conformance"), torch.no_grad(), suppress(BackendError):  # a backend may refuse, aloud
                self.law.test(subject, length or (subject.length if self.law.sized else SHORT))
        except Exception as error:
            return subject.comparisons, error
        return subject.comparisons, None


def _described(error: Exception) -> str:
    if isinstance(error, Violation):
        return str(error)
    frames = traceback.walk_tb(error.__traceback__)
    outside = [
        (f, line) for f, line in frames if f.f_globals.get("__name__", "").split(".")[0] not in ("plugformer", "torch")
    ]
    where = f" (at {outside[-1][0].f_code.co_filename}:{outside[-1][1]})" if outside else ""
    return f"{type(error).__name__}: {' '.join(str(error).split())}{where}"
