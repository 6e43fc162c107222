"""What a run asks of Slurm: a task and a GPU for each of its devices, on each of its nodes."""

import os
import subprocess
from dataclasses import dataclass
from functools import cached_property

from omegaconf import DictConfig, OmegaConf

from plugformer.composition.spec import Tree
from plugformer.registry.errors import ConfigError
from plugformer.sweeps.running.resources import Demand

SHAPE_FLAGS = ("nodes", "ntasks", "ntasks-per-node", "ntasks-per-gpu", "gpus", "gpus-per-node", "gpus-per-task")
"""The flags of `sbatch` that follow from `devices` and `nodes`."""


def refuse_own_shape(launcher: Tree) -> None:
    """Submitit would start further tasks or nodes, which the run knows nothing of."""
    for key, instead in (("tasks_per_node", "devices"), ("nodes", "nodes")):
        if (count := launcher.get(key, 1)) != 1:
            raise ConfigError(
                f"hydra.launcher.{key}={count} would not spread a run over more devices. Use {instead}={count}."
            )
    for key, value in launcher.get("additional_parameters", {}).items():
        if key.replace("_", "-") in SHAPE_FLAGS or (key == "gres" and "gpu" in str(value)):
            raise ConfigError(
                f"hydra.launcher.additional_parameters.{key} cannot be used: devices=N and nodes=M say how many tasks "
                "and GPUs a run gets, and hydra.launcher.gres=gpu:TYPE which GPUs."
            )


@dataclass
class SlurmRequest:
    launcher: Tree
    """The resolved settings of `hydra/launcher=submitit_slurm`."""

    @classmethod
    def of(cls, launcher: DictConfig) -> "SlurmRequest":
        return cls(OmegaConf.to_container(launcher, resolve=True))  # type: ignore[arg-type]

    def shape(self, demand: Demand) -> Tree:
        """The launcher's settings that depend on the run.

        GPUs are asked for by the node and never by the task, which would hide a rank's neighbours from NCCL.
        """
        if (gpus := self.gpus_named(demand)) is None:
            gpus = demand.devices if not demand.cpu_only and self._partition_has_gpus else 0
        gres = [f"{name}:{gpus}" if name == self._gpu_gres and _count_in(name) is None else name for name in self._gres]
        return {
            "nodes": demand.nodes,
            "tasks_per_node": demand.devices,
            "gpus_per_node": gpus if gpus and self._gpu_gres is None else None,
            "gpus_per_task": None,
            "gres": ",".join(gres) or None,
        }

    def gpus_named(self, demand: Demand) -> int | None:
        """The GPUs on each node that the settings ask for, if they speak of any. It must be 0 or the run's devices."""
        per_node: dict[str, int] = {}
        if (count := self.launcher["gpus_per_node"]) is not None:
            per_node[f"gpus_per_node={count}"] = count
        if (count := self.launcher["gpus_per_task"]) is not None:
            per_node[f"gpus_per_task={count}"] = count * demand.devices
        if (gres := self._gpu_gres) is not None:
            per_node[f"gres={gres}"] = demand.devices if (count := _count_in(gres)) is None else count
        for setting, count in per_node.items():
            if count and demand.cpu_only:
                raise ConfigError(f"hydra.launcher.{setting} would do nothing with device=cpu. Leave it out.")
            if count not in (0, demand.devices):
                raise ConfigError(
                    f"hydra.launcher.{setting} gives {count} GPU(s) on each node to a run with "
                    f"devices={demand.devices}. Leave the number out: each run is given as many as its devices."
                )
        return max(per_node.values(), default=None)

    @property
    def _gres(self) -> list[str]:
        """The generic resources, such as `gpu:a100:2`."""
        return [name for name in (self.launcher["gres"] or "").split(",") if name]

    @property
    def _gpu_gres(self) -> str | None:
        return next((name for name in self._gres if name.partition(":")[0] == "gpu"), None)

    @cached_property
    def _partition_has_gpus(self) -> bool:
        """What `device=auto` goes by, since the node that submits may have no GPU, or the only one."""
        named = self.launcher["additional_parameters"].get("partition") or self.launcher["partition"]
        named = os.environ.get("SBATCH_PARTITION") or named
        rows = [line.partition(" ") for line in self.call("sinfo", "--all", "--noheader", "--format=%P %G")]
        return any(
            "gpu" in gres and (partition.rstrip("*") in named.split(",") if named else partition.endswith("*"))
            for partition, _, gres in rows
        )

    def call(self, command: str, *flags: str) -> list[str]:
        """The rows that a command of Slurm's prints, whatever filters the user's environment holds for it."""
        if clusters := self.launcher["additional_parameters"].get("clusters"):
            flags = (*flags, f"--clusters={clusters}")
        unfiltered = {name: value for name, value in os.environ.items() if not name.startswith(f"{command.upper()}_")}
        try:
            done = subprocess.run([command, *flags], env=unfiltered, capture_output=True, text=True)
        except FileNotFoundError:
            raise ConfigError(
                f"hydra/launcher=submitit_slurm needs Slurm, and this machine has no {command}."
            ) from None
        if done.returncode:
            raise ConfigError(f"Slurm's {command} failed. {done.stderr.strip()}")
        return done.stdout.splitlines()


def _count_in(gres: str) -> int | None:
    """2 of `gpu:a100:2` and of `gpu:2`, and None of `gpu:a100`."""
    last = gres.rpartition(":")[2]
    return int(last) if last.isdecimal() else None
