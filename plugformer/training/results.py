"""What `result.json` says of a run's updates: their cost, and the curves in its log."""

from collections.abc import Sequence

import torch

from plugformer.analysis.costs import count_parameters, training_flops
from plugformer.composition.spec import Tree
from plugformer.training.diagnostics import QUANTITIES
from plugformer.training.state import History
from plugformer.training.trainer import Trainer


def measurements(trainer: Trainer, history: History) -> Tree:
    peak = torch.cuda.max_memory_allocated() if trainer.job.hardware.cuda else trainer.tensor_bytes
    return {
        "parameters": count_parameters(trainer.model),
        "seconds": history.seconds,
        "eval_seconds": history.eval_seconds,
        "steps": history.step,
        "tokens": trainer.tokens,
        "flops": trainer.tokens * training_flops(trainer.job.blueprint.outline(), trainer.job.run.train.length),
        "tokens_per_second": trainer.tokens / history.seconds if history.seconds else None,
        "peak_memory_bytes": peak or None,
        "kernels": trainer.kernels,
    }


def curves(history: History) -> Tree:
    stretches = [record for record in history.records if "loss" in record]
    # What the parts and the diagnostics report is named PATH/NAME.
    last = {name: value for record in stretches[-1:] for name, value in record.items() if "/" in name}
    names = dict.fromkeys(name for record in stretches for name in record if name.partition("/")[2] in QUANTITIES)
    diagnostics = [
        {"layer": name.partition("/")[0], "quantity": name.partition("/")[2], "curve": _curve(stretches, name)}
        for name in names
    ]
    return {
        "curve": _curve(stretches, "loss"),
        "spent": [[record["step"], record["tokens"], record["seconds"]] for record in stretches if "seconds" in record],
        "grad_norms": _curve(stretches, "grad_norm"),
        **({"part_figures": last} if last else {}),
        **({"diagnostics": diagnostics} if diagnostics else {}),
        "validations": [record for record in history.records if "val_loss" in record],
    }


def _curve(records: Sequence[Tree], name: str) -> list[list[float]]:
    return [[record["step"], record[name]] for record in records if record.get(name) is not None]
