"""Four ranks, as two nodes of two, train in shards. The first writes what it saw to `seen.json`.

They are forked from this process, so that the libraries are imported once.
"""

import json
import os
import signal
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

import plugformer
from plugformer.components.weights import tensors_of
from plugformer.registry.discovery import load_file
from plugformer.registry.errors import CheckpointError
from plugformer.training.devices.memory_estimate import MemoryEstimate
from plugformer.training.devices.sharding import whole
from plugformer.training.folder.checkpoint import save_model
from plugformer.training.loop import train
from plugformer.training.trainer import Trainer
from support import first_weights
from support.runs import job

RUN = [
    *("task=copy", "task.examples=8", "train.length=6", "train.batch_size=8", "train.accumulate=2", "train.steps=4"),
    *("depth=2", "architecture=rescaled", "feedforward=drawn", "init=orthogonal", "head.tied=true", "eval.every=2"),
]
IDLE = {
    "reduced once": ("parallel=fsdp", True),
    "reduced within a node": ("parallel=hsdp train.activation_checkpointing=true", False),
    "looped": ("parallel=hsdp loops=2", True),
}
"""The keys of each case, and whether the ranks have room for whole gradients."""


class Choosing(plugformer.Sublayers):
    """Each pass draws which sublayers it uses, and one of its experts, but never the last."""

    def __init__(self, dim, attention, cross_attention, feedforward, norm, dropout):
        super().__init__(dim, attention, cross_attention, feedforward, norm, dropout)
        self.experts = torch.nn.ModuleList(plugformer.Linear(dim, dim, bias=True) for _ in range(9))

    def forward(self, x, context):
        for name, sublayer, its_context in self.steps(context):
            if torch.rand(()) < 0.5:
                x = x + sublayer(self.norms[name](x), its_context)
        return x + self.experts[int(torch.randint(8, ()))](x)


def idle_gradients(*keys, has_room=True):
    """Those of one batch, in eight micro-batches that each draw for themselves."""
    trainer = trainer_of(*keys, "block=choosing", has_room=has_room)
    trainer.backward(trainer.batches(0), 0)
    return {name: None if p.grad is None else whole(p.grad) for name, p in trainer.model.named_parameters()}


def run(folder, parallel, stop=None):
    def watch(done, loss):
        if done == stop:
            os.kill(os.getpid(), signal.SIGTERM)

    with suppress(SystemExit):
        train(job(*RUN, f"parallel={parallel}", f"out={folder}", "resume=true"), Path(folder), watch)


def trainer_of(*keys, has_room=True):
    """It is enough that one rank has no room for whole gradients."""
    with patch.object(MemoryEstimate, "reduces_once", lambda self: has_room or dist.get_rank() != 2):
        return Trainer(job(*RUN, *keys, "out=unused"))


def round_gradients(module, inputs):
    """Multiples of 2^-20 add up exactly in float32, so the order in which the ranks reduce them changes no bit."""
    for parameter in module.parameters():
        if not isinstance(parameter, DTensor):  # the others are still shards, and their own layer gathers them
            parameter.register_hook(lambda gradient: (gradient * 2**20).round() / 2**20)


def one_step(trainer):
    """The gradient norm, how often each module's gradients were reduced, and the rows that this rank has of one."""
    reductions = []
    for module in (trainer.model, *trainer.model.decoder.layers):
        module.set_all_reduce_hook(reductions.append)  # it is called once a reduction is complete, across nodes too
        module.register_forward_pre_hook(round_gradients)
    with patch.object(dist, "all_reduce", wraps=dist.all_reduce) as across:
        trainer.step(0)
    between_nodes = [call for call in across.call_args_list if call.kwargs.get("group") is not None]
    rows = len(trainer.model.decoder.layers[0].feedforward.out.weight.to_local())
    return {"norm": float(trainer.grad_norm), "reductions": len(reductions), "across": len(between_nodes), "rows": rows}


def play(rank):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank % 2), WORLD_SIZE="4", LOCAL_WORLD_SIZE="2")
    dist.init_process_group("gloo", f"file://{Path('store').resolve()}", rank=rank, world_size=4)
    seen = {}
    for parallel in ("fsdp", "hsdp"):
        seen[f"{parallel} without room"] = one_step(trainer_of(f"parallel={parallel}", has_room=False))
        trainer = trainer_of(f"parallel={parallel}")
        save_model(trainer, Path(f"first-{parallel}", "checkpoint"))
        seen[parallel] = one_step(trainer)
        trainer.restart()
        torch.save({name: whole(t.detach()) for name, t in tensors_of(trainer.model).items()}, f"{parallel}-{rank}.pt")
    try:
        save_model(trainer, Path("store", "is a file"))
    except CheckpointError as error:
        seen["unwritable"] = str(error)
    idle = {case: idle_gradients(*keys.split(), has_room=has_room) for case, (keys, has_room) in IDLE.items()}
    run("hsdp", "hsdp")
    for parallel, stop in (("hsdp", 2), ("fsdp", 3), ("hsdp", None)):
        run("switched", parallel, stop)
    run("narrowed", "hsdp", stop=2)
    if rank == 0:
        torch.save(idle, "idle.pt")
        Path("seen.json").write_text(json.dumps(seen))
    dist.destroy_process_group()


if __name__ == "__main__":
    load_file(Path(first_weights.__file__))
    plugformer.register("block", "choosing", Choosing)
    Trainer(job(*RUN)).step(0)  # which imports the rest
    torch.multiprocessing.start_processes(play, (), 4, start_method="fork")
