"""Two devices against one: DDP and FSDP, or a sweep. Prints Markdown, and exits 1 if their losses differ."""

import argparse
import json
import os
import socket
import subprocess
import sys
from contextlib import redirect_stdout
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from plugformer.cli.main import main as plugformer

MODEL = ("dim=64", "depth=2", "heads=4", "attention=gqa")
# Targets are of unequal lengths, and 5 rows are cut as 3 and 2, so the ranks' token counts always differ.
RUN = (*MODEL, "task=reverse", "train.batch_size=5", "train.steps=12", "threads=1")
RECIPES = {
    "float32": ["precision=float32", "positional=t5", "train.accumulate=2"],
    "bfloat16": ["precision=bfloat16", "head.tied=true", "train.activation_checkpointing=true"],
}
TOLERANCES = {"float32": 1e-4, "bfloat16": 2e-2}
"""Of each loss, as between libraries in the training benchmark."""
PLUGIN = Path(__file__).with_name("noting_norm.py")
HEADER = "| Run | Devices | Largest difference in a loss | Allowed | Agrees |\n|---|---:|---:|---:|---|"


def ranks(device: str, folder: Path) -> bool:
    met = []
    for precision, recipe in RECIPES.items():
        _here("train", *RUN, *recipe, f"device={device}", f"out={folder / precision}")
    for (precision, recipe), parallel in product(RECIPES.items(), ("ddp", "fsdp")):
        out = folder / f"{parallel}-{precision}"
        if _torchrun("train", *RUN, *recipe, f"device={device}", f"parallel={parallel}", f"out={out}"):
            count = _result(out)["ranks"]
            met.append(_row(f"{parallel}, {precision}", count, _apart(out, folder / precision), TOLERANCES[precision]))
        else:
            print(f"| {parallel}, {precision} | | it failed | | NO |", flush=True)
            met.append(False)
    return all(met)


def sweep(device: str, folder: Path) -> bool:
    """Each run's norm notes where it ran, which its result does not say."""
    grid = ("ablate", "--plugin", str(PLUGIN), *RUN, f"device={device}", "precision=float32", "norm=noting", "seeds=3")
    for name, launcher in {"one": ["hydra/launcher=basic"], "two": []}.items():
        os.environ["PLACES"] = str(places := folder / f"{name}.txt")
        arguments = [*grid, "positional=rope,alibi", *launcher, f"out={folder / name}"]
        if (command := subprocess.Popen([sys.executable, "-m", "plugformer", *arguments], stdout=sys.stderr)).wait():
            raise SystemExit(command.returncode)
    runs = [path.parent.relative_to(folder / "one") for path in (folder / "one").rglob("result.json")]
    apart = max(_apart(folder / "two" / run, folder / "one" / run) for run in runs)
    # The command itself probes each arm before the workers train it. On a CPU, the workers stand for the devices.
    noted = [line.split() for line in places.read_text().splitlines() if not line.startswith(f"{command.pid} ")]
    used = {where if device == "cuda" else process for process, where in noted if where.startswith(device)}
    return _row(f"a sweep of {len(runs)} runs", len(used), apart, TOLERANCES["float32"])


def _here(*command: str) -> None:
    with redirect_stdout(sys.stderr):
        if status := plugformer(command):
            raise SystemExit(status)


def _torchrun(*command: str) -> bool:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    arguments = [sys.executable, *launcher, "-m", "plugformer", *command]
    return not subprocess.run(arguments, env=environment, stdout=sys.stderr).returncode


def _result(folder: Path) -> dict:
    return json.loads((folder / "result.json").read_text())


def _apart(folder: Path, expected: Path) -> float:
    """Over the training curve and the last validation."""
    found, wanted = (
        torch.tensor([*(loss for _, loss in result["curve"]), result["metrics"]["val_loss"]], dtype=torch.float64)
        for result in map(_result, (folder, expected))
    )
    return float((found / wanted - 1).abs().max())


def _row(title: str, devices: int, apart: float, allowed: float) -> bool:
    met = devices >= 2 and apart <= allowed
    print(f"| {title} | {devices} | {apart:.1e} | {allowed:.0e} | {'yes' if met else 'NO'} |", flush=True)
    return met


def main() -> int:
    parts = {part.__name__: part for part in (ranks, sweep)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu takes two processes")
    args = parser.parse_args()
    if args.device == "cuda" and torch.cuda.device_count() < 2:
        parser.error(f"this needs two GPUs, and PyTorch finds {torch.cuda.device_count()}")
    print(HEADER, flush=True)
    with TemporaryDirectory() as folder:
        return int(not parts[args.part](args.device, Path(folder)))


if __name__ == "__main__":
    raise SystemExit(main())
