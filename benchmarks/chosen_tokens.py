"""A layer on an eighth of the tokens against one on all, forward and backward. Exits 1 on a missed target."""

import argparse

import torch
from measuring import Work, machine, measure, ratio
from torch import Tensor

import plugformer

CPU, DIM, HEADS, TARGET = torch.device("cpu"), 512, 8, 1 / 3
SHAPES = ((8, 256), (2, 1024), (1, 4096))
"""Rows and their length."""


class OnMultiples(plugformer.Block):
    """One layer, on the tokens whose id is a multiple of 8. The rows so choose different numbers."""

    def __init__(self, blocks: plugformer.Blocks) -> None:
        super().__init__()
        self.inner = blocks(1, share=1 / 8)

    def forward(self, x: Tensor, context: plugformer.Context) -> Tensor:
        return context.run(self.inner, x, only=context.tokens % 8 == 0)


def training_pass(block: str, tokens: Tensor) -> Work:
    """Of a whole model of one layer, whose embedding, final norm and small head count on both sides."""
    model = plugformer.build(f"dim={DIM}", f"heads={HEADS}", "depth=1", "vocab_size=16", f"block={block}")
    return lambda: torch.autograd.grad(model(tokens).logits.square().sum(), list(model.parameters()))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds, passed = parser.parse_args().rounds, True
    plugformer.register("block", "on_multiples", OnMultiples)
    torch.manual_seed(0)
    header = "| Rows x tokens | All, ms | An eighth, ms | Time ratio | Target |"
    print(machine(CPU), "", header, "|---" * 5 + "|", sep="\n")
    for rows, length in SHAPES:
        tokens = torch.randint(16, (rows, length))
        rivals = {block: training_pass(block, tokens) for block in ("pre_norm", "on_multiples")}
        full, eighth = measure(rivals, CPU, rounds).values()
        share, shown = ratio(eighth, full)
        verdict = f"under {TARGET:.2f}" + " MISSED" * (share >= TARGET)
        print(f"| {rows} x {length:,} | {1000 * full.median:.0f} | {1000 * eighth.median:.0f} | {shown} | {verdict} |")
        passed &= share < TARGET
    return int(not passed)


if __name__ == "__main__":
    raise SystemExit(main())
