"""`attention=moba` against causal SDPA, forward and backward. Exits 1 on a missed target."""

import argparse
from collections.abc import Iterator

import torch
from measuring import machine, measure
from open_parts import CPU, MIXER, SIZES, Row, agree, faster, growth, report, training

import plugformer

LONG, SPEEDUP, GROWTH = 16384, 4, 15
MOBA = ("attention=moba", "attention.blocks=8", "attention.block_size=64")


def moba(rounds: int) -> Iterator[Row]:
    """The whole mixers, with their projections, RoPE and the choice of blocks."""
    ours, plain = plugformer.build(*SIZES, *MOBA), plugformer.build(*SIZES, *MOBA, "backend=reference")
    tokens = torch.randint(16, (1, LONG // 10))
    agree(ours(tokens).logits, plain(tokens).logits)
    softmax = plugformer.build(*SIZES, "backend=flash")
    rivals = {"ours": training(ours, MIXER, LONG), "sdpa": training(softmax, MIXER, LONG)}
    found = measure(rivals | {"short": training(ours, MIXER, LONG // 10)}, CPU, rounds)
    long, short = found["ours"], found["short"]
    yield faster(f"a `moba` mixer at {LONG:,} tokens, against `mha` through SDPA", long, found["sdpa"], SPEEDUP)
    yield from growth("the same, against a tenth of the length", long, short, GROWTH)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    torch.manual_seed(0)
    print(f"{machine(CPU)}\n")
    return report(moba(args.rounds))


if __name__ == "__main__":
    raise SystemExit(main())
