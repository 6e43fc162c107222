"""The device and precision of a run."""

import os
from dataclasses import dataclass

import torch

from plugformer.composition.run import RunSpec
from plugformer.registry.contracts.training import Batch
from plugformer.registry.errors import ConfigError
from plugformer.utils.host import host_memory

SHORT_NAMES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    dtype: torch.dtype
    """What matrix products run in. Weights stay float32."""

    @classmethod
    def choose(cls, run: RunSpec) -> "Hardware":
        """`auto` takes CUDA if there is any, and bfloat16 on a GPU that has it. This also sets the thread count."""
        if run.device == "cuda" and not torch.cuda.is_available():
            raise ConfigError("device=cuda, but PyTorch finds no GPU here. Use device=cpu or device=auto.")
        cuda = run.device != "cpu" and torch.cuda.is_available()
        precision = SHORT_NAMES.get(run.precision, run.precision)
        if precision == "auto":
            precision = "bfloat16" if cuda and torch.cuda.is_bf16_supported(including_emulation=False) else "float32"
        if run.threads is not None:
            torch.set_num_threads(run.threads)
        if cuda and "LOCAL_RANK" in os.environ:
            if (index := int(os.environ["LOCAL_RANK"])) >= torch.cuda.device_count():
                raise ConfigError(f"Local rank {index} has no GPU of its own. Lower torchrun's --nproc-per-node.")
            torch.cuda.set_device(index)
        return cls(torch.device("cuda" if cuda else "cpu"), getattr(torch, precision))

    @property
    def precision(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def memory(self) -> int | None:
        """The device's capacity in bytes."""
        return torch.cuda.get_device_properties(self.device).total_memory if self.cuda else host_memory()

    @property
    def cuda(self) -> bool:
        return self.device.type == "cuda"

    def synchronise(self) -> None:
        if self.cuda:
            torch.cuda.synchronize()

    def autocast(self) -> torch.autocast:
        mixed = self.dtype != torch.float32
        return torch.autocast(self.device.type, self.dtype if mixed else None, enabled=mixed)

    def move(self, batch: Batch) -> Batch:
        """Scalars, such as counts, stay on the host, where reading them is free."""
        return {name: t.to(self.device, non_blocking=True) if t.ndim else t for name, t in batch.items()}

    def seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)
        if self.cuda:
            torch.cuda.manual_seed(seed)
