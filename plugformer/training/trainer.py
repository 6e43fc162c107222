"""Optimising a model on a task, one step at a time."""

import math

import torch
from torch import Tensor

from plugformer.components.seeds import derive
from plugformer.components.skeleton.model import Model, Output
from plugformer.hardware import Hardware
from plugformer.registry.contracts.training import Task
from plugformer.training.job import Job
from plugformer.training.optimizers import sort_parameters
from plugformer.training.schedules import rate_factor


class Trainer:
    def __init__(self, job: Job) -> None:
        self.job, run, registry = job, job.run, job.config.registry
        self.model = job.blueprint.create().to(job.hardware.device, torch.float32).train()
        self.model.tokenizer = job.task.tokenizer
        self.forward = torch.compile(self.model, fullgraph=True) if run.compile else self.model
        optimizer = registry["optimizer"].find(run.optimizer.name).create(run.optimizer.options)
        self.optimizers = optimizer.create(sort_parameters(self.model), run.train.lr or optimizer.default_lr)
        self.peaks = [(group, group["lr"]) for each in self.optimizers for group in each.param_groups]
        self.schedule = registry["schedule"].find(run.schedule.name).create(run.schedule.options)
        self.warmup = min(200, run.train.steps // 10) if run.train.warmup is None else run.train.warmup
        self.scaler = torch.amp.GradScaler(job.hardware.device.type, enabled=job.hardware.dtype == torch.float16)
        self.trainable = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        self.kernels: list[str] = []
        """The attention kernels that the first step ran."""

    def step(self, step: int) -> Tensor:
        """One update. Its data and its dropout depend on the seed and `step` alone. Returns the task's mean loss."""
        run, hardware, task = self.job.run, self.job.hardware, self.job.task
        factor = rate_factor(self.schedule, step, run.train.steps, self.warmup)
        for group, peak in self.peaks:
            group["lr"] = peak * factor
        batch = hardware.move(task.batch(run.seed, step, run.train.batch_size))
        hardware.seed(derive(run.seed, "dropout", step))
        with hardware.autocast():
            loss = task.loss(self._call, batch)
        mean = loss.total / loss.count
        self.scaler.scale(mean if loss.auxiliary is None else mean + loss.auxiliary).backward()
        for optimizer in self.optimizers:
            self.scaler.unscale_(optimizer)
        if run.train.clip is not None:
            torch.nn.utils.clip_grad_norm_(self.trainable, run.train.clip, foreach=True)
        for optimizer in self.optimizers:
            self.scaler.step(optimizer)
            optimizer.zero_grad()
        self.scaler.update()
        return mean.detach()

    def _call(self, *inputs: Tensor, **named: Tensor) -> Output:
        out: Output = self.forward(*inputs, **named)
        self.kernels = self.kernels or sorted(set(out.kernels.values()))
        return out


@torch.no_grad()
def evaluate(model: Model, task: Task, hardware: Hardware, batch_size: int) -> dict[str, float]:
    """`val_loss`, in nats per target over the whole validation split, and the task's own metrics."""
    training = model.training
    model.eval()
    total, count = torch.zeros((), dtype=torch.float64, device=hardware.device), 0
    with hardware.autocast():
        for batch in task.validation(batch_size):
            loss = task.loss(model, hardware.move(batch))
            total, count = total + loss.total, count + loss.count
        val_loss = float(total) / count
        metrics = {"val_loss": val_loss, **(task.metrics(model, val_loss) if math.isfinite(val_loss) else {})}
    model.train(training)
    return metrics
