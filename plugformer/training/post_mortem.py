"""Saying where a run diverged, when that was noticed only after the step."""

from pathlib import Path

from plugformer.training.divergence import Diverged, Divergence, trace
from plugformer.training.evaluation import evaluate
from plugformer.training.folder import STATE
from plugformer.training.state import latest_state, load_state
from plugformer.training.trainer import Trainer


def post_mortem(trainer: Trainer, folder: Path, step: int) -> Divergence:
    """The fault showed by `step`: in its loss, in the weights after it, or in a validation.

    A GPU's steps are not checked as they go, and by now one bad gradient has spoilt every weight. So they are taken
    again from the last save, each with its check.
    """
    job, model = trainer.job, trainer.model
    if not trainer.checks_each_step:
        if (state := latest_state(folder / STATE)) is None:
            trainer.restart()
        trainer.checks_each_step = True
        try:
            for repeated in range(0 if state is None else load_state(state, trainer).step, step):
                trainer.step(repeated)
        except Diverged as error:
            return error.found or Divergence(step)
    return trace(model, job.ranks, step, lambda: evaluate(model, job.task, job.hardware, job.pass_size, job.ranks))
