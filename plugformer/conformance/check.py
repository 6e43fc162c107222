"""One law on one composition, and the report when it fails."""

import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch

from plugformer.components.seeds import stream
from plugformer.conformance.comparison import Comparison, Violation, holds_throughout, likeness_to_rounding, unexplained
from plugformer.conformance.subject import LONGEST, SHORT, Subject
from plugformer.registry.errors import PlugformerError

IN_TRAINING = (
    "It holds in eval mode, so look at what depends on self.training, on dropout or on gradients: statistics over the "
    "batch or the length, a capacity that tokens compete for, or a second path that forgets the mask."
)


class LawBroken(PlugformerError, AssertionError):
    def __init__(self, law: "Law", message: str) -> None:
        super().__init__(message)
        self.law = law


class CheckSkipped(UserWarning):
    """A check that could not run, or not in full."""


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
    """Whether a failure is retried on shorter inputs, so that the report shows the smallest."""
    sized: bool = True
    """Whether the length is chosen to fill the model's attention windows. False if it does not use that model."""
    thorough: bool = False
    """Whether it is also tried on long inputs, and in training mode."""
    always_long: bool = False
    """Whether it keeps the long inputs when it is not `thorough`."""
    applies: Callable[[Subject], bool] = lambda subject: True

    def briefly(self) -> "Law":
        return replace(self, thorough=False)

    def __str__(self) -> str:
        return self.name if self.number is None else f"law {self.number} ({self.name})"


def law(
    name: str, statement: str, likely_cause: str, number: int | None = None, *settings: Any, **named: Any
) -> Callable[[Callable[[Subject, int], None]], Law]:
    return lambda test: Law(name, statement, likely_cause, test, number, *settings, **named)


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
    """Call it. It raises `LawBroken`, which is an AssertionError, if the law fails.

    If some of it could not run, it warns and returns the reason.
    """

    law: Law
    subject: Subject

    def __str__(self) -> str:
        return f"{self.law.name}: {' '.join(self.subject.overrides)}"

    def __call__(self) -> str | None:
        __tracebackhide__ = True
        if (reason := self.run()) is not None:
            warnings.warn(f"Skipped {self}: {reason}", CheckSkipped, stacklevel=2)
        return reason

    def run(self) -> str | None:
        """Like calling it, but without the warning."""
        __tracebackhide__ = True
        skips: list[str] = []
        for subject, length in self._trials():
            if (failure := self._failure(subject, length)) is not None:
                self._report(subject, length, failure)
            skips += subject.skips
        if self.law.thorough and self.subject.widest_window >= LONGEST:
            skips.append(f"its window is wider than the kit's {LONGEST:,} tokens. Check it with a narrower one.")
        return next(iter(skips), None)

    def _trials(self) -> Iterator[tuple[Subject, int | None]]:
        """Each subject and length to try; None is the default length. Lazy, since a long length needs a built model."""
        subject = self.subject
        yield subject, None
        if self.law.thorough or self.law.always_long:
            long = [subject.long] if subject.takes_tokens and subject.long > subject.length else []
            yield from ((subject, length) for length in long)
        if self.law.thorough:
            yield from ((subject.in_training, length) for length in (None, *long))

    def _report(self, subject: Subject, length: int | None, failure: tuple[Exception, str]) -> NoReturn:
        __tracebackhide__ = True
        if self.law is not running and self.law.sized and not isinstance(failure[0], Violation):
            Check(running, subject).run()  # a model that cannot run at all says nothing about this law
        if self.law.shrinks:
            with suppress(Exception):  # a model that cannot be built has no smaller input
                longer = (SHORT << n for n in range(8) if SHORT << n < (length or subject.length))
                failures = (self._failure(subject, size) for size in (*range(1, SHORT), *longer))
                failure = next(filter(None, failures), failure)
        error, trying = failure
        raise LawBroken(
            self.law,
            f"{self.law} is broken{' in training mode' * subject.training}: {self.law.statement}\n"
            f"  composition:    {' '.join(subject.overrides)}\n"
            f"  smallest input: {trying or 'any'}\n"
            f"  found:          {_described(error)}\n"
            f"  likely cause:   {IN_TRAINING if subject.training and self.law.number != 7 else self.law.likely_cause}",
        ) from (None if isinstance(error, Violation) else error)

    def _failure(self, subject: Subject, length: int | None) -> tuple[Exception, str] | None:
        """The error and the input that caused it, or None if the law holds up to rounding."""
        found, error = self._run(subject, length)
        miss, exact = next((comparison for comparison in found if not comparison.holds), None), []
        if miss is not None and error is None and subject.dtype != torch.float64:
            miss = unexplained(found, exact := self._run(subject.in_float64, length)[0])
        if (
            miss is not None
            and holds_throughout(found, exact)
            and not all(self._recurs(subject, length, n) for n in (1, 2))
        ):
            return None
        if miss is not None:
            return Violation(f"{miss}{likeness_to_rounding(miss, found, exact)}"), miss.input
        return None if error is None else (error, subject.trying)

    def _recurs(self, subject: Subject, length: int | None, draw: int) -> bool:
        """Whether it fails on other random tokens too. On one input, rounding alone can flip a ReLU or a router."""
        twins = subject, subject.in_float64
        for twin in twins:
            twin.draw += draw
        try:
            found, error = self._run(subject, length)
            missed = error is not None or not all(comparison.holds for comparison in found)
            return missed and (error is not None or unexplained(found, self._run(twins[1], length)[0]) is not None)
        finally:
            for twin in twins:
                twin.draw -= draw

    def _run(self, subject: Subject, length: int | None) -> tuple[list[Comparison], Exception | None]:
        subject.trying, subject.comparisons, subject.skips = "", [], []
        try:
            with stream("conformance"), torch.no_grad(), subject.casting(), subject.may_decline():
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
