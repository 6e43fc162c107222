"""The overhead of logging, callbacks and diagnostics: the trainer's loop against a bare one.

The variants take turns step by step, on a model small enough for any overhead to show.
"""

import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

import plugformer
from plugformer.composition.config import configure
from plugformer.training.job import Job
from plugformer.training.loop import TrainingLoop
from plugformer.training.signals import Signals
from plugformer.training.trainer import Trainer

STEPS = 1000
RUN = ["dim=64", "depth=2", "device=cpu", f"train.steps={STEPS}"]


class Listener(plugformer.Callback):
    def on_step(self, run: plugformer.RunContext, figures: object) -> None:
        """Is called at every step."""


def bare() -> Callable[[], None]:
    trainer, steps = Trainer(Job.prepare(configure(RUN))), iter(range(STEPS))

    def advance() -> None:
        step = next(steps)
        trainer.optimisation.set_lr(step)
        trainer.backward(trainer.job.task.batch(0, step, trainer.job.run.train.batch_size), step)
        torch.nn.utils.clip_grad_norm_(trainer.trainable, 1.0, foreach=True)
        trainer.optimisation.optimizers[0].step()
        trainer.model.zero_grad()

    return advance


def looped(folder: Path, *overrides: str, callbacks: tuple[plugformer.Callback, ...] = ()) -> Callable[[], None]:
    trainer = Trainer(Job.prepare(configure([*RUN, *overrides])))
    return TrainingLoop(trainer, folder, Signals(), None, callbacks).train_step


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as top:
        variants = {
            "a bare loop": bare(),
            "the trainer, with both off": looped(Path(top, "off")),
            "a callback at each step": looped(Path(top, "callback"), callbacks=(Listener(),)),
            "train.diagnostics=true": looped(Path(top, "diagnostics"), "train.diagnostics=true"),
        }
        seconds: dict[str, list[float]] = {name: [] for name in variants}
        for _ in range(STEPS):
            for name, advance in variants.items():
                started = time.perf_counter()
                advance()
                seconds[name].append(time.perf_counter() - started)
    # Ten steps hold one line of the log. The median over such stretches leaves out the machine's hiccups.
    usual = {n: statistics.median(sum(s[i : i + 10]) / 10 for i in range(0, STEPS, 10)) for n, s in seconds.items()}
    for name, each in usual.items():
        print(f"| {name} | {1000 * each:.2f} ms | {each / usual['a bare loop'] - 1:+.1%} |")
