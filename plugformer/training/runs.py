"""A whole run: updates, validations and saves, from the first step or the last saved one to `result.json`."""

import math
import shutil
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor

from plugformer.analysis.costs import count_parameters
from plugformer.checkpoints.format import write_checkpoint
from plugformer.checkpoints.proof import rebuild, saving_fault
from plugformer.composition.spec import Tree
from plugformer.registry.errors import PluginWarning
from plugformer.training.causality import in_doubt
from plugformer.training.claim import claimed, describe
from plugformer.training.evaluation import evaluate, final_metrics
from plugformer.training.folder import (
    BEST,
    CHECKPOINT,
    RESULT,
    RESULT_FORMAT,
    STATE,
    finished_result,
    read_record,
)
from plugformer.training.job import Job
from plugformer.training.log import MetricsLog, finite_or_null
from plugformer.training.migration import as_begun
from plugformer.training.parallel import whole
from plugformer.training.signals import Signals, Stop
from plugformer.training.state import History, latest_state, load_state, save_state
from plugformer.training.trainer import Trainer
from plugformer.utils.storage import write_json

CURVE_POINTS = 100
SECONDS_BETWEEN_SAVES = 600
BEST_METRICS = "metrics.json"
LOADS_AS_ANOTHER = "so the checkpoint loads as another model than the one that was scored."

Watcher = Callable[[int, float], None]
"""Hears the number of steps done and the recent training loss."""


class Diverged(Exception):
    """The loss or the weights are no longer finite."""


def train(job: Job, folder: Path, watch: Watcher | None = None, on_claim: Callable[[], None] | None = None) -> Tree:
    """Train, evaluate and save. With `resume`, continue what the folder holds, or return its finished result.

    SIGINT saves the run and then raises KeyboardInterrupt. SIGTERM and SIGUSR2 save it and raise SystemExit.
    `on_claim` is called once the folder holds nothing but this run's own work.
    """
    job = as_begun(job, folder)
    with ExitStack() as stack:
        stack.enter_context(job.hardware.in_force())
        stack.enter_context(job.ranks.joined(job.hardware))
        # The model is built first, so that failing to build it costs nothing that the folder holds.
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
                result = TrainingLoop(trainer, folder, signals, watch).carry_out()
    return result


class TrainingLoop:
    def __init__(self, trainer: Trainer, folder: Path, signals: Signals, watch: Watcher | None) -> None:
        self.trainer, self.job, self.folder, self.signals, self.watch = trainer, trainer.job, folder, signals, watch
        state = latest_state(folder / STATE)
        self.history = History() if state is None else load_state(state, trainer)
        self.best = read_record(folder / BEST / BEST_METRICS)
        self.saved_step, self.saved_at = self.history.step, time.monotonic()
        self.pending: list[Tensor] = []
        """Losses that are still on the device, where waiting for each would stall it."""
        self.started = 0.0
        self.notes: list[str] = []
        self.log: MetricsLog | None = None
        if self.job.ranks.leads:
            self.log = MetricsLog(folder, self.history.records, self.history.step, self.job.run.train.tensorboard)
        if self.job.hardware.cuda:
            torch.cuda.reset_peak_memory_stats()

    def carry_out(self) -> Tree:
        status, metrics = "completed", {"val_loss": math.nan}
        try:
            self.validate_if_due()  # a run may have been stopped in the middle of a validation
            while self.history.step < self.job.run.train.steps:
                self.advance()
            metrics = self.validate(final=True)
            self.save_model(CHECKPOINT)
            self.prove_checkpoint()
        except Diverged:
            status = "diverged"
        except Stop:
            status = "interrupted"
        finally:
            if self.log is not None:
                self.log.close()
        result = self.result(status, metrics)
        if self.job.ranks.leads:
            write_json(self.folder / RESULT, result)
            if status == "interrupted":
                print(f"Saved step {self.saved_step} in {self.folder}. Add resume=true to continue.", file=sys.stderr)
            else:
                shutil.rmtree(self.folder / STATE, ignore_errors=True)
        self.job.ranks.wait()
        return result

    def advance(self) -> None:
        """One update, and whatever falls due after it."""
        run, history = self.job.run, self.history
        if not self.pending:
            self.started = time.perf_counter()
        self.pending.append(self.trainer.step(history.step))
        history.step += 1
        last = history.step == run.train.steps
        if last or _due(history.step, max(1, min(50, run.train.steps // CURVE_POINTS))):
            self.record_loss()
        self.validate_if_due()
        overdue = run.train.save_every is None and time.monotonic() - self.saved_at > SECONDS_BETWEEN_SAVES
        signal, wanted = self.job.ranks.agree(self.signals.received, overdue or self.signals.save_wanted)
        if signal or wanted or _due(history.step, run.train.save_every):
            self.signals.save_wanted = False
            self.save()
        if signal:
            self.signals.received = signal
            raise Stop

    def settle(self) -> None:
        """Fetch the pending losses, and stop the clock."""
        if self.pending:
            self.history.losses += torch.stack(self.pending).tolist()
            self.job.hardware.synchronise()
            self.history.seconds += time.perf_counter() - self.started
            self.pending = []
        if not all(map(math.isfinite, self.history.losses)):
            raise Diverged

    def record_loss(self) -> None:
        self.settle()
        trainer, history = self.trainer, self.history
        loss, history.losses = fmean(history.losses), []
        lr = trainer.lr * trainer.factor(history.step - 1)
        progress = {"loss": loss, "lr": lr, "tokens": trainer.tokens, "seconds": history.seconds}
        self.record(progress | trainer.counters.figures())
        if self.watch is not None:
            self.watch(history.step, loss)

    def record(self, values: dict[str, float]) -> Tree:
        self.history.records.append(record := {"step": self.history.step, **finite_or_null(values)})
        if self.log is not None:
            self.log.write(record)
        return record

    def validate_if_due(self) -> None:
        run, step = self.job.run, self.history.step
        if 0 < step < run.train.steps and _due(step, run.eval.every):
            latest = self.history.records[-1] if self.history.records else {}
            if latest.get("step") != step or "val_loss" not in latest:
                self.validate(final=False)

    def validate(self, final: bool) -> dict[str, float]:
        self.settle()
        job, model, alone = self.job, self.trainer.model, self.job.ranks.size == 1
        started = time.perf_counter()
        try:
            with self.signals.promptly(alone):
                if final:
                    metrics = final_metrics(model, job)
                else:
                    metrics = evaluate(model, job.task, job.hardware, job.pass_size, job.ranks)
        except BaseException:
            if alone:  # the weights are sound, whatever went wrong; a rank cannot save without the others
                self.save()
            raise
        self.history.eval_seconds += time.perf_counter() - started
        if not math.isfinite(metrics["val_loss"]):
            raise Diverged
        record = self.record(metrics)
        if job.run.eval.every is not None and self.improves(record):
            self.best = record
            self.save_model(BEST)
            if job.ranks.leads:
                write_json(self.folder / BEST / BEST_METRICS, record)
        return metrics

    def improves(self, record: Tree) -> bool:
        name = self.job.task.headline
        sign = 1 if self.job.task.metric_names[name] == "higher" else -1
        return record.get(name) is not None and (self.best is None or sign * record[name] > sign * self.best[name])

    def save(self) -> None:
        self.settle()
        if not self.trainer.finite():
            raise Diverged
        if self.history.step > self.saved_step:
            save_state(self.folder / STATE, self.trainer, self.history)
            self.save_model(CHECKPOINT)
        self.saved_step, self.saved_at = self.history.step, time.monotonic()

    def save_model(self, name: str) -> None:
        model, ranks = self.trainer.model, self.job.ranks
        if ranks.sharded:
            gathered = ((key, whole(tensor)) for key, tensor in model.state_dict().items())
            weights = {key: tensor.cpu() for key, tensor in gathered if ranks.leads}
            if ranks.leads:
                model = self.job.blueprint.outline()
                model.load_state_dict(weights, assign=True)
                for fact in ("tokenizer", "origin", "eos", "earlier_runs"):
                    setattr(model, fact, getattr(self.trainer.model, fact))
        if ranks.leads:
            write_checkpoint(model, self.folder / name, self.job.config.registry)

    def prove_checkpoint(self) -> None:
        """A plugin may have learnt something that is not in the state_dict. The run's figures stand all the same."""
        job, model = self.job, self.trainer.model
        doubtful = job.ranks.leads and not job.ranks.sharded and in_doubt(job)
        if doubtful and (fault := saving_fault(model, rebuild(model, job.config.registry))):
            self.notes.append(f"Warning: {fault}, {LOADS_AS_ANOTHER}")
            warnings.warn(f"{fault}, {LOADS_AS_ANOTHER}", PluginWarning, stacklevel=2)

    def result(self, status: str, metrics: dict[str, float]) -> Tree:
        trainer, history = self.trainer, self.history
        peak = torch.cuda.max_memory_allocated() if self.job.hardware.cuda else trainer.tensor_bytes
        return {
            "format": RESULT_FORMAT,
            "status": status,
            "parameters": count_parameters(trainer.model),
            "seconds": history.seconds,
            "eval_seconds": history.eval_seconds,
            "metrics": finite_or_null(metrics),
            "best": self.best,
            "steps": history.step,
            "tokens": trainer.tokens,
            "tokens_per_second": trainer.tokens / history.seconds if history.seconds else None,
            "peak_memory_bytes": peak or None,
            "kernels": trainer.kernels,
            **describe(self.job),
            "notes": [*self.job.notes, *trainer.model.embedding.notes, *self.notes],
            "curve": [[record["step"], record["loss"]] for record in history.records if "loss" in record],
            **({"part_figures": figures} if (figures := _part_figures(history)) else {}),
            "validations": [record for record in history.records if "val_loss" in record],
        }


def _part_figures(history: History) -> Tree:
    """The last that the parts reported, such as the load on each layer's experts."""
    last = next((record for record in reversed(history.records) if "loss" in record), {})
    return {name: value for name, value in last.items() if "/" in name}


def _due(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0
