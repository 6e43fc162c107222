"""A whole run: updates, validations and saves, from the first step or the last saved one to `result.json`."""

import math
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor

from plugformer.composition.spec import Tree
from plugformer.registry.contracts.callback import Callback, RunContext
from plugformer.training.budgets import length_notes, steps_in_time
from plugformer.training.callbacks import Callbacks, create_callbacks
from plugformer.training.claim import claimed, describe
from plugformer.training.decay import steps_before_decay
from plugformer.training.divergence import Diverged, Divergence
from plugformer.training.evaluation import evaluate, final_metrics
from plugformer.training.extension import keep_before_decay
from plugformer.training.folder import BEST, CHECKPOINT, RESULT, STATE, finished_result, read_record
from plugformer.training.job import Job
from plugformer.training.log import MetricsLog, finite_or_null, logged
from plugformer.training.migration import as_begun
from plugformer.training.post_mortem import post_mortem
from plugformer.training.results import curves, measurements
from plugformer.training.saving import prove_checkpoint, save_model
from plugformer.training.signals import Signals, Stop
from plugformer.training.state import History, latest_state, load_state, save_state
from plugformer.training.timing import clock_for
from plugformer.training.trainer import Trainer
from plugformer.utils.storage import write_json

SECONDS_BETWEEN_SAVES = 600
BEST_METRICS = "metrics.json"

Watcher = Callable[[int, float], None]
"""Hears the number of steps done and the recent training loss."""


def train(
    job: Job,
    folder: Path,
    watch: Watcher | None = None,
    on_claim: Callable[[], None] | None = None,
    callbacks: Sequence[Callback] = (),
) -> Tree:
    """Train, evaluate and save. With `resume`, continue what the folder holds, or return its finished result.

    SIGINT saves the run and then raises KeyboardInterrupt. SIGTERM and SIGUSR2 save it and raise SystemExit.
    `on_claim` is called once the folder holds nothing but this run's own work. `callbacks` join the job's own.
    """
    job = as_begun(job, folder)
    with ExitStack() as stack:
        stack.enter_context(job.hardware.in_force())
        stack.enter_context(job.ranks.joined(job.hardware))
        # The model is built first, so that failing to build it costs nothing that the folder holds.
        callbacks = [*create_callbacks(job.run, job.config.registry), *callbacks]
        trainer = None if job.run.resume and finished_result(folder) else Trainer(job)
        job.ranks.wait()
        if job.ranks.leads:
            stack.enter_context(claimed(folder, job))
            if on_claim is not None:
                on_claim()
        job.ranks.wait()
        result = finished_result(folder)
        if result is None:
            trainer = trainer or Trainer(job)
            with Signals() as signals:
                loop = TrainingLoop(trainer, folder, signals, watch, callbacks)
                with closing(loop.callbacks):
                    result = loop.carry_out()
    return result


class TrainingLoop:
    def __init__(
        self, trainer: Trainer, folder: Path, signals: Signals, watch: Watcher | None, callbacks: Sequence[Callback]
    ) -> None:
        self.trainer, self.job, self.folder, self.signals, self.watch = trainer, trainer.job, folder, signals, watch
        run, leads, state = self.job.run, self.job.ranks.leads, latest_state(folder / STATE)
        self.history = history = History() if state is None else load_state(state, trainer)
        self.best = read_record(folder / BEST / BEST_METRICS)
        self.saved_step, self.saved_at = history.step, time.monotonic()
        self.pending: list[tuple[Tensor, Tensor]] = []
        """Each step's loss and gradient norm, still on the device, where waiting for each would stall it."""
        self.clock, self.started = clock_for(self.job), 0.0
        self.notes: list[str] = []
        self.log = MetricsLog(folder, history.records) if leads else None
        self.context = RunContext(trainer.model, folder, describe(self.job), run.train.steps, history.records, leads)
        self.callbacks = Callbacks(callbacks, self.context)
        self.stopped = False
        """Whether a callback on any rank has ended the training."""
        self.decay_starts = steps_before_decay(run, self.job.config.registry) if run.train.extendable else None
        if self.job.hardware.cuda:
            torch.cuda.reset_peak_memory_stats()

    def carry_out(self) -> Tree:
        ending: Tree = {"status": "completed"}
        metrics = {"val_loss": math.nan}
        try:
            self.follow_clock()
            self.tell("on_start")
            self.after_step()  # a run may have been interrupted in the middle of that
            while self.history.step < self.trainer.steps and not self.stopped:
                self.advance()
            if self.history.step < self.trainer.steps:
                ending["stopped"] = self.wind_up()
            if self.job.run.train.seconds is not None:
                self.notes += length_notes(self.job.task, self.job.run, self.history.step)
            metrics = self.validate(final=True)
            save_model(self.trainer, self.folder / CHECKPOINT)
            self.notes += prove_checkpoint(self.trainer)
        except Diverged as error:
            found = error.found or self.look_back()
            ending = {"status": "diverged", "error": str(found), "divergence": asdict(found)}
        except Stop:
            ending = {"status": "interrupted"}
        result = self.result(ending, metrics)
        if self.job.ranks.leads:
            write_json(self.folder / RESULT, result)
            if ending["status"] == "interrupted":
                way_on = "" if self.job.run.resume else " Add resume=true to continue."
                print(f"Saved step {self.saved_step} in {self.folder}.{way_on}", file=sys.stderr)
            else:
                shutil.rmtree(self.folder / STATE, ignore_errors=True)
        self.job.ranks.wait()
        self.callbacks.tell("on_end", result)
        return result

    def advance(self) -> None:
        """One update, and whatever falls due after it."""
        history, trainer = self.history, self.trainer
        if not self.pending:
            self.started = self.clock()
        self.pending.append((trainer.step(history.step), trainer.grad_norm))
        history.step += 1
        if self.callbacks.hear_steps:
            self.settle()
            self.tell("on_step", {"loss": history.losses[-1], "grad_norm": history.grad_norms[-1], "lr": self.lr})
        first_timing = history.step == 1 and self.job.run.train.seconds is not None
        if first_timing or logged(history.step, trainer.steps):
            self.record_loss()
            self.follow_clock()
        self.after_step()

    def follow_clock(self) -> None:
        """Under `train.seconds`, revise the steps so that the schedule is as far along as the time is."""
        if (budget := self.job.run.train.seconds) is not None:
            (microseconds,) = self.job.ranks.agree(round(1e6 * self.history.seconds))
            self.trainer.aim_for(steps_in_time(budget, self.history.step, microseconds / 1e6))
            self.context.steps = self.trainer.steps

    def after_step(self) -> None:
        self.validate_if_due()
        if self.history.step == self.decay_starts:
            self.check_weights()
            keep_before_decay(self.folder, self.trainer, self.history)
        self.heed_requests()

    def heed_requests(self) -> None:
        """Save or stop, if the clock, a signal or a callback on any rank asks for it."""
        every, signals = self.job.run.train.save_every, self.signals
        overdue = every is None and time.monotonic() - self.saved_at > SECONDS_BETWEEN_SAVES
        asked = signals.received, overdue or signals.save_wanted, self.context.stopped is not None
        signal, wanted, stopped = self.job.ranks.agree(*asked)
        self.stopped = bool(stopped)
        if signal or wanted or (self.history.step > self.saved_step and _due(self.history.step, every)):
            signals.save_wanted = False
            self.save()
        if signal:
            signals.received = signal
            raise Stop

    def wind_up(self) -> str:
        """After a callback's stop. The final validation takes the place of one that was made at this step."""
        history, reason = self.history, self.context.stopped or "a callback on another rank asked for it"
        if self.just_validated():
            history.records.pop()
            self.log = self.log and MetricsLog(self.folder, history.records)
        if self.pending or history.losses:
            self.record_loss()
        self.notes.append(f"Warning: stopped after {history.step:,} of {self.trainer.steps:,} steps: {reason}.")
        return reason

    def look_back(self) -> Divergence:
        history = self.history
        bad = [index for index, loss in enumerate(history.losses) if not math.isfinite(loss)]
        step = history.step - len(history.losses) + bad[0] + 1 if bad else history.step
        try:
            with self.signals.promptly(self.job.ranks.size == 1):
                return post_mortem(self.trainer, self.folder, step)
        except Stop:
            return Divergence(step)

    def tell(self, event: str, *news: Tree) -> None:
        self.context.step = self.history.step
        with self.saving_on_error():
            self.callbacks.tell(event, *news)

    @contextmanager
    def saving_on_error(self) -> Iterator[None]:
        """Around work that leaves the weights sound, whatever goes wrong. A rank cannot save without the others."""
        try:
            yield
        except BaseException:
            if self.job.ranks.size == 1:
                self.save()
            raise

    def settle(self) -> None:
        """Fetch the pending figures, and stop the clock."""
        if self.pending:
            losses, norms = (torch.stack(column).tolist() for column in zip(*self.pending, strict=True))
            self.history.losses += losses
            self.history.grad_norms += norms
            self.job.hardware.synchronise()
            self.history.seconds += self.clock() - self.started
            self.pending = []
        if not all(map(math.isfinite, self.history.losses)):
            raise Diverged

    @property
    def lr(self) -> float:
        """Of the latest step."""
        return self.trainer.lr * self.trainer.factor(self.history.step - 1)

    def record_loss(self) -> None:
        self.settle()
        trainer, history = self.trainer, self.history
        norms = list(filter(math.isfinite, history.grad_norms))  # under float16, some steps overflow and are skipped
        means = {"loss": fmean(history.losses), "grad_norm": fmean(norms or [math.nan])}
        history.losses, history.grad_norms = [], []
        progress = {**means, "lr": self.lr, "tokens": trainer.tokens, "seconds": history.seconds}
        diagnosis, trainer.diagnosis = trainer.diagnosis, {}
        self.record(progress | trainer.counters.figures() | diagnosis)
        if self.watch is not None:
            self.watch(history.step * self.job.run.train.steps // trainer.steps, means["loss"])

    def record(self, values: dict[str, float]) -> Tree:
        self.history.records.append(record := {"step": self.history.step, **finite_or_null(values)})
        if self.log is not None:
            self.log.write(record)
        self.tell("on_log", record)
        return record

    def just_validated(self) -> bool:
        return any(record["step"] == self.history.step and "val_loss" in record for record in self.history.records[-1:])

    def validate_if_due(self) -> None:
        run, step = self.job.run, self.history.step
        if 0 < step < self.trainer.steps and _due(step, run.eval.every) and not self.just_validated():
            self.validate(final=False)

    def validate(self, final: bool) -> dict[str, float]:
        self.settle()
        job, model = self.job, self.trainer.model
        started = self.clock()
        with self.saving_on_error(), self.signals.promptly(job.ranks.size == 1):
            if final:
                metrics = final_metrics(model, job)
            else:
                metrics = evaluate(model, job.task, job.hardware, job.pass_size, job.ranks)
        self.history.eval_seconds += self.clock() - started
        if not math.isfinite(metrics.get("val_loss", 0)):
            raise Diverged
        record = self.record(metrics)
        if job.run.eval.every is not None and job.task.metric_names and self.improves(record):
            self.best = record
            save_model(self.trainer, self.folder / BEST)
            if job.ranks.leads:
                write_json(self.folder / BEST / BEST_METRICS, record)
        if not (self.stopped and self.history.step < self.trainer.steps):
            self.tell("on_validation", metrics)
        return metrics

    def improves(self, record: Tree) -> bool:
        name = self.job.task.headline
        sign = 1 if self.job.task.metric_names[name] == "higher" else -1
        return record.get(name) is not None and (self.best is None or sign * record[name] > sign * self.best[name])

    def check_weights(self) -> None:
        self.settle()
        if not self.trainer.finite():
            raise Diverged

    def save(self) -> None:
        self.check_weights()
        if self.history.step > self.saved_step:
            save_state(self.folder / STATE, self.trainer, self.history)
            save_model(self.trainer, self.folder / CHECKPOINT)
        self.saved_step, self.saved_at = self.history.step, time.monotonic()

    def result(self, ending: Tree, metrics: dict[str, float]) -> Tree:
        return {
            "format": self.context.description["format"],
            **ending,
            "metrics": finite_or_null(metrics),
            "best": self.best,
            **measurements(self.trainer, self.history),
            **self.context.description,
            "notes": [*self.job.notes, *self.trainer.model.embedding.notes, *self.notes],
            **curves(self.history),
        }


def _due(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0
