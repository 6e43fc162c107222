"""The tasks that Slurm's `srun` has started, as the ranks of one run."""

import os
import re
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch.distributed as dist
from hydra.core.utils import env_override

from plugformer.registry.errors import ConfigError
from plugformer.training.launching.launcher import loopback_environment

PORTS = range(20_000, 32_000)
"""Below those that Linux hands out by itself."""
PORTS_BETWEEN_STEPS = 1009
LOOPBACK = "127.0.0.1"


@contextmanager
def task_as_rank(devices: int, nodes: int) -> Iterator[None]:
    """Within this, a task of `srun` is one rank of the run, as if torchrun had started it."""
    variables = rank_variables(devices, nodes)
    with ExitStack() as stack:
        if variables.get("MASTER_ADDR") == LOOPBACK:
            # The store at which PyTorch's ranks meet would listen on every interface. So rank 0 provides one.
            variables |= loopback_environment() | {"TORCHELASTIC_USE_AGENT_STORE": "True"}
            if variables["RANK"] == "0":
                stack.enter_context(_store_on_loopback(int(variables["MASTER_PORT"])))
        stack.enter_context(env_override(variables))
        yield


@contextmanager
def _store_on_loopback(port: int) -> Iterator[object]:
    listener = socket.create_server((LOOPBACK, port)).detach()  # the store closes it
    store = dist.TCPStore(  # type: ignore[attr-defined]
        LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener
    )
    yield store  # the name keeps it alive until then


def rank_variables(devices: int, nodes: int) -> dict[str, str]:
    """The environment that torchrun would give this task. Empty if the process is not to be a rank.

    The tasks of runs on one device have nothing to do with each other. A lone task starts its own ranks, and so does a
    command typed into the shell of `srun --pty`, which no other task runs.
    """
    slurm = os.environ
    typed = "SLURM_PTY_PORT" in slurm and os.isatty(0)  # a job that is submitted from that shell inherits the variable
    if devices * nodes == 1 or slurm.get("SLURM_STEP_NUM_TASKS", "1") == "1" or typed or "RANK" in slurm:
        return {}
    if (layout := slurm["SLURM_STEP_TASKS_PER_NODE"]) != (f"{devices}(x{nodes})" if nodes > 1 else str(devices)):
        raise ConfigError(
            f"devices={devices} nodes={nodes} takes one task for each device, but srun's tasks per node are {layout}. "
            f"Give srun --nodes={nodes} --ntasks-per-node={devices}."
        )
    local_rank = int(slurm["SLURM_LOCALID"])
    # Jobs that share a node have ids that are close together, and so get different ports. So do the steps of a job.
    port = int(slurm["SLURM_JOB_ID"]) + PORTS_BETWEEN_STEPS * int(slurm["SLURM_STEP_ID"])
    variables = {
        "RANK": int(slurm["SLURM_NODEID"]) * devices + local_rank,
        "LOCAL_RANK": 0 if _sees_only_its_own_gpu(devices) else local_rank,
        "WORLD_SIZE": devices * nodes,
        "LOCAL_WORLD_SIZE": devices,
        "MASTER_ADDR": _first_host(slurm["SLURM_STEP_NODELIST"]) if nodes > 1 else LOOPBACK,
        "MASTER_PORT": PORTS[port % len(PORTS)],
    }
    return {name: str(value) for name, value in variables.items()}


def _sees_only_its_own_gpu(devices: int) -> bool:
    """As under `--gpus-per-task=1`. Under `--gpus-per-node=1` it also sees one GPU, but the other tasks share it."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    has_one_each = int(os.environ.get("SLURM_GPUS_ON_NODE", 0)) >= devices or "SLURM_GPUS_PER_TASK" in os.environ
    return bool(visible) and "," not in visible and has_one_each


def _first_host(hosts: str) -> str:
    """`rack2-gpu07` of `rack[2-3]-gpu[07,09-12],cpu1`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).partition(",")[0]
