"""Optimising a model on a task, one step at a time."""

import copy
from contextlib import nullcontext
from dataclasses import replace

import torch
from torch import Tensor

from plugformer.components.architectures import Model
from plugformer.components.seeds import derive
from plugformer.registry.contracts.training import Batch, Loss
from plugformer.registry.errors import ConfigError, PluginError
from plugformer.training.compiling import compiled
from plugformer.training.counts import Counters
from plugformer.training.forward import TrainingForward
from plugformer.training.heap import keep_freed_memory
from plugformer.training.job import Job
from plugformer.training.memory import Footprint
from plugformer.training.parallel import whole
from plugformer.training.parameters import check_coverage, sort_parameters
from plugformer.training.preflight import compare_with_reference
from plugformer.training.recompute import recompute_layers
from plugformer.training.schedules import rate_factor


class Trainer:
    def __init__(self, job: Job) -> None:
        self.job, run, registry, ranks = job, job.run, job.config.registry, job.ranks
        self.model = job.blueprint.create(job.task.tokenizer).float().train()
        self.model.tokenizer = job.task.tokenizer or self.model.tokenizer
        if run.train.steps:
            _note_training(self.model, job)
        if run.train.activation_checkpointing:
            recompute_layers(self.model)
        takes_targets = self.model.takes_targets  # asked before FSDP adds hooks of its own
        ranks.shard(self.model, job.hardware)
        forward = compiled(self.model, ranks, run.train.activation_checkpointing) if run.compile else self.model
        self.forward = ranks.replicate(forward)
        self.counters = Counters(self.model, job.hardware.device)
        self.call = TrainingForward(self.forward, takes_targets, self.counters)
        if not job.hardware.cuda:
            keep_freed_memory()
        self.lr = job.lr
        self.create_optimizers(stacks=True)
        self.schedule = registry["schedule"].find(run.schedule.name).create(run.schedule.options)
        self.warmup = min(200, run.train.steps // 10) if run.train.warmup is None else run.train.warmup
        self.scaler = torch.amp.GradScaler(job.hardware.device.type, enabled=job.hardware.dtype == torch.float16)
        self.trainable = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        self.kernels: list[str] = []
        """The attention kernels that the first step ran."""
        self.tokens = 0
        """Read so far, on all ranks."""
        self.tensor_bytes = 0
        """Weights, gradients, optimizer state, and what the first forward pass kept for the backward pass."""
        if job.hardware.cuda and run.train.steps:
            self.preflight()

    def preflight(self) -> None:
        """Compare the attention kernels with `reference`, on what this rank's first pass will read."""
        job, accumulate = self.job, self.job.run.train.accumulate
        batch, parts = job.task.batch(job.data_seed, 0, job.run.train.batch_size), job.ranks.size * accumulate
        first = batch if parts == 1 else _part(batch, job.ranks.rank * accumulate, parts)
        compare_with_reference(self.model, job.task, first, job.hardware)

    def create_optimizers(self, stacks: bool) -> None:
        """Without `stacks`, the optimizer is not told which parameters are stacked matrices."""
        choice, parameters = self.job.run.optimizer, sort_parameters(self.model)
        optimizer = self.job.config.registry["optimizer"].find(choice.name).create(choice.options)
        parameters, self.stacks = parameters if stacks else replace(parameters, stacked=[]), stacks
        self.optimizers: list[torch.optim.Optimizer] = optimizer.create(parameters, self.lr)
        check_coverage(choice.name, self.optimizers, parameters)
        self.peaks = [(group, group["lr"]) for each in self.optimizers for group in each.param_groups]

    def factor(self, step: int) -> float:
        return rate_factor(self.schedule, step, self.job.run.train.steps, self.warmup)

    def step(self, step: int) -> Tensor:
        """One update. Its data and its dropout depend on the seed and `step` alone. Returns the task's mean loss."""
        run, task, factor = self.job.run, self.job.task, self.factor(step)
        for group, peak in self.peaks:
            group["lr"] = peak * factor
        batch = task.batch(self.job.data_seed, step, run.train.batch_size)
        self.tokens += task.tokens(batch)
        footprint = None if self.tensor_bytes else Footprint()
        try:
            mean = self.backward(batch, step, footprint)
        except torch.OutOfMemoryError:
            raise ConfigError(
                f"The device ran out of memory at step {step + 1}. Raise train.accumulate, which keeps the batch, "
                "or set train.activation_checkpointing=true, and add resume=true."
            ) from None
        for optimizer in self.optimizers:
            self.scaler.unscale_(optimizer)
        if run.train.clip is not None:
            torch.nn.utils.clip_grad_norm_(self.trainable, run.train.clip, foreach=True)
        for optimizer in self.optimizers:
            self.scaler.step(optimizer)
        self.scaler.update()
        self.counters.deliver(self.job.ranks)
        if footprint is not None:
            self._measure(footprint)
        self.model.zero_grad()
        return mean

    def backward(self, batch: Batch, step: int, footprint: Footprint | None = None) -> Tensor:
        """Leave the gradients of the mean loss over all the batch's targets, however the batch is cut up."""
        ranks, accumulate = self.job.ranks, self.job.run.train.accumulate
        if ranks.size * accumulate == 1:
            loss = self._loss(batch, derive(self.job.data_seed, "dropout", step), footprint)
            mean = loss.total / _at_least_one(loss.count)
            self.scaler.scale(mean if loss.auxiliary is None else mean + loss.auxiliary).backward()
            return mean.detach()
        # The count of targets is known only once every part has run, so a stand-in divides the sums until then.
        stand_in = max(1, self.job.task.tokens(batch))
        sums = torch.zeros(2, dtype=torch.float64, device=self.job.hardware.device)
        first = ranks.rank * accumulate
        for index in range(first, first + accumulate):
            quiet = ranks.parallel == "ddp" and index < first + accumulate - 1
            with self.forward.no_sync() if quiet else nullcontext():
                part = _part(batch, index, ranks.size * accumulate)
                seed = derive(self.job.data_seed, "dropout", step, index)
                loss = self._loss(part, seed, footprint if index == first else None)
                total = loss.total if loss.auxiliary is None else loss.total + loss.count * loss.auxiliary
                self.scaler.scale(total / stand_in).backward()
            sums[0] += loss.total.detach()
            sums[1] += loss.count
        total, count = ranks.sum(sums)
        correction = (stand_in * ranks.size / count.clamp(min=1)).float()  # the ranks' gradients were averaged
        for gradient in (parameter.grad for parameter in self.trainable if parameter.grad is not None):
            (gradient.to_local() if hasattr(gradient, "to_local") else gradient).mul_(correction)
        return torch.div(total, count.clamp(min=1)).float()

    def finite(self) -> bool:
        """Whether the weights are. One bad gradient spoils them a step before the loss shows it."""
        return bool(whole(torch.nn.utils.get_total_norm([p.detach() for p in self.trainable])).isfinite())

    def _loss(self, batch: Batch, seed: int, footprint: Footprint | None) -> Loss:
        hardware = self.job.hardware
        hardware.seed(seed)
        with hardware.autocast(), nullcontext() if footprint is None else footprint.saved_for_backward():
            loss = self.job.task.loss(self.call, hardware.move(batch))
        self.kernels = self.kernels or self.call.kernels
        if self.model.head.has_own_loss() and not self.call.head_gave_loss:
            spec = self.model.spec
            raise ConfigError(
                f"head={spec.head.name} has a loss of its own, which task={self.job.run.task.name} with architecture="
                f"{spec.architecture.name} would leave out. A task must call the model with plugformer.for_head(...), "
                "and an architecture's forward must pass `targets` and `smoothing` on."
            )
        return loss

    def _measure(self, activations: Footprint) -> None:
        """The activations have been freed and their addresses reused, so the rest is counted apart from them."""
        activations.add(self.model.parameters())
        rest = Footprint()
        rest.add(parameter.grad for parameter in self.trainable)
        rest.add(value for each in self.optimizers for state in each.state.values() for value in state.values())
        self.tensor_bytes = activations.nbytes + rest.nbytes


def _note_training(model: Model, job: Job) -> None:
    """What its checkpoints must know in order to use the model as it was trained."""
    task, model.earlier_runs = job.task, job.earlier_runs + 1
    if model.eos is None:
        model.eos = task.document_closing
    if model.tokenizer is not None:
        model.tokenizer = tokenizer = copy.copy(model.tokenizer)  # a sweep's runs share the task's
        if task.document_opening is not None:
            tokenizer.trained_opening = task.document_opening
        if tokenizer.trained_length is not None:
            tokenizer.trained_length = max(tokenizer.trained_length, job.run.train.length)


def _at_least_one(count: int | Tensor) -> int | Tensor:
    return count.clamp(min=1) if isinstance(count, Tensor) else max(1, count)


def _part(batch: Batch, index: int, parts: int) -> Batch:
    rows = {tensor.shape[:1] for tensor in batch.values()}
    if len(rows) > 1 or min(rows) < (parts,):
        shapes = {name: list(tensor.shape) for name, tensor in batch.items()}
        raise PluginError(f"The task's batch {shapes} cannot be cut into {parts}: it needs one row per example.")
    return {name: tensor.tensor_split(parts)[index] for name, tensor in batch.items()}
