"""The peak memory, kernel launches and waits for the device of one training step, on the simulated card.

Run it with `make bench-cuda`. It exits 1 on a missed target.
"""

import argparse
import gc
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from measuring import machine

from plugformer.composition.config import configure
from plugformer.training.job import Job
from plugformer.training.trainer import Trainer
from simulated_card import KERNELS, counting

CUDA, WARM_UP = torch.device("cuda"), 3
DIM, DEPTH, HEADS, HIDDEN, VOCABULARY, ROWS, LENGTH = 768, 12, 12, 2048, 50304, 16, 1024
"""A Llama of GPT-2's size, and its batch."""
LLAMA = f"dim={DIM} depth={DEPTH} heads={HEADS} feedforward.hidden={HIDDEN} train.batch_size={ROWS}"
ONE_LAYER = f"dim={DIM} depth=1 heads={HEADS} max_length=2048 train.batch_size=8 train.length=2048"
MEAN_DOCUMENT = 256
GRAPHED = {"The demo": "experiment=demo", "The default model": ""}
FEW_LAUNCHES = 5


@dataclass(frozen=True)
class Counted:
    peak_bytes: int
    """With the weights and the optimizer's state."""
    launches: int
    waits: list[str]
    """The file and line of each."""
    kernels: tuple[str, ...] = ()
    """Those that our token mixers ran."""


Row = tuple[str, Counted, dict[str, bool]]
"""A title, its figures, and whether each of its targets is met."""


def count(step: Callable[[int], object]) -> Counted:
    """The first steps make the optimizer's state, compile kernels and record graphs, so a later one is counted."""
    gc.collect()  # the model of the row before
    for index in range(WARM_UP):
        step(index)
    torch.cuda.reset_peak_memory_stats()
    with counting() as counted:
        step(WARM_UP)
    return Counted(torch.cuda.max_memory_allocated(), counted.launches, list(counted.waits))


class UncheckedTrainer(Trainer):
    def preflight(self) -> None:
        """Kernels compute nothing here, so none would pass its comparison with the plain formula."""


def ours(keys: str, vocabulary: int = 256) -> Counted:
    """The step that `plugformer train` takes, on a file of random tokens. Token 0 may serve to end documents."""
    random = np.random.default_rng(0)
    tokens = random.integers(1, vocabulary, 200_000, dtype=np.uint16)
    tokens[random.random(len(tokens)) < 1 / MEAN_DOCUMENT] = 0
    with tempfile.TemporaryDirectory() as folder:
        np.save(path := Path(folder, "tokens.npy"), tokens)
        overrides = ["device=cuda", "data=tokens", f"data.path={path}", f"vocab_size={vocabulary}", *keys.split()]
        trainer = UncheckedTrainer(Job.prepare(configure([*overrides, "compile=false"])))
        return replace(count(trainer.step), kernels=tuple(trainer.kernels))


def theirs() -> Counted:
    """transformers' Llama in the usual loop: SDPA, bfloat16 autocast, clipping, and AdamW's fused kernel."""
    sizes = {"hidden_size": DIM, "num_hidden_layers": DEPTH, "num_attention_heads": HEADS, "intermediate_size": HIDDEN}
    config = transformers.LlamaConfig(**sizes, vocab_size=VOCABULARY, use_cache=False, attn_implementation="sdpa")
    model = transformers.LlamaForCausalLM(config).to(CUDA).train()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step(index: int) -> None:
        tokens = torch.randint(VOCABULARY, (ROWS, LENGTH + 1)).pin_memory().to(CUDA, non_blocking=True)
        with torch.autocast("cuda", torch.bfloat16):
            loss = F.cross_entropy(model(tokens[:, :-1]).logits.flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    # It reads its positions back to look for packed rows. There are none, but only a card that computes could say so.
    with patch("transformers.masking_utils.find_packed_sequence_indices", return_value=None):
        return count(step)


def llama() -> Iterator[Row]:
    title = f"Llama of GPT-2's size, {ROWS} x {LENGTH:,} tokens"
    yield f"transformers' {title}", (peer := theirs()), {}
    found = ours(f"{LLAMA} train.length={LENGTH}", VOCABULARY)
    lean = {"under 11 GB": found.peak_bytes < 11e9, "no more launches than theirs": found.launches <= peer.launches}
    yield f"Our {title}", found, lean | {"no wait": not found.waits}


def never_waits(title: str, keys: str) -> Callable[[], Iterator[Row]]:
    def rows() -> Iterator[Row]:
        found = ours(keys)
        yield title, found, {"no wait": not found.waits}

    return rows


def t5() -> Iterator[Row]:
    yield "One layer with RoPE", (rope := ours(ONE_LAYER)), {}
    found = ours(f"{ONE_LAYER} positional=t5")
    yield "One layer with a T5 bias", found, {"at most twice RoPE's launches": found.launches <= 2 * rope.launches}


def graphs() -> Iterator[Row]:
    """A graph is kept only if its replay gives the eager loss, so this needs a card that computes its values."""
    for title, keys in GRAPHED.items():
        for mode, how in (("false", "eager"), ("auto", "replayed")):
            trainer = Trainer(Job.prepare(configure(["device=cuda", *keys.split(), f"compile={mode}"])))
            found = replace(count(trainer.step), kernels=tuple(trainer.kernels))
            targets = {f"at most {FEW_LAUNCHES} launches": found.launches <= FEW_LAUNCHES, "no wait": not found.waits}
            if trainer.graphs.replays:  # a graph's own memory does not count as allocated
                found = replace(found, peak_bytes=torch.cuda.max_memory_reserved())
            yield f"{title}, {how}", found, targets if mode == "auto" else {}
            trainer.close()


PARTS = {
    "llama": llama,
    "experts": never_waits("The default model with `feedforward=moe`", "feedforward=moe"),
    "gated_delta": never_waits("One layer of `gated_delta`", f"{ONE_LAYER} attention=gated_delta"),
    "mamba2": never_waits("One layer of `mamba2`", f"{ONE_LAYER} attention=mamba2"),
    "documents": never_waits("One layer on packed documents", f"{ONE_LAYER} data.boundary=0"),
    "window": never_waits("One layer on packed documents, with a window", f"{ONE_LAYER} data.boundary=0 pattern=local"),
    "t5": t5,
}
"""These run with `--kernels skip`."""
COMPUTED_PARTS = {"graphs": graphs}


def line(title: str, found: Counted, targets: dict[str, bool]) -> str:
    places = ", ".join(f"{times} at {Path(place).name}" for place, times in Counter(found.waits).items())
    verdicts = ", ".join(f"{target} {'met' if met else 'MISSED'}" for target, met in targets.items())
    figures = f"{found.peak_bytes / 1e9:.2f} | {found.launches:,} | {places or 0}"
    return f"| {title} | {', '.join(found.kernels)} | {figures} | {verdicts} |"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = PARTS if KERNELS == "skip" else COMPUTED_PARTS
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(parts)} (default: all)")
    names, passed = parser.parse_args().parts or parts, True
    if unknown := [name for name in names if name not in parts]:
        parser.error(f"there is no part {unknown[0]} under --kernels {KERNELS}. Choose from {', '.join(parts)}.")
    print(f"{machine(CUDA)}, transformers {transformers.__version__}")
    print("The card is simulated: PyTorch's host code runs, its kernels do not, and nothing is timed.")
    print("Each row is one training step in bfloat16, which is eager unless it says so.")
    print(f"One layer is {DIM} wide, and reads 8 x 2,048 tokens.\n")
    print("| Case | Kernels | Peak memory, GB | Launches | Waits | Targets |\n|---|---|---:|---:|---:|---|")
    for name in names:
        for title, found, targets in parts[name]():
            print(line(title, found, targets), flush=True)
            passed &= all(targets.values())
    return int(not passed)


if __name__ == "__main__":
    raise SystemExit(main())
