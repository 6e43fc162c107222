"""plugformer against the libraries that people would use instead. Prints Markdown; fails if their outputs disagree."""

import argparse
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

import commands
import saving
import torch
from contest import OURS, Contest, Setting, hold
from limits import Limits
from measuring import Measured, machine, ratio
from workloads import CPU_ONLY, WORKLOADS

PARTS = (*WORKLOADS, "saving", "commands")
HEADER = (
    "| Workload | Library | Speed | Share of limit | Peak MiB | plugformer's speed-up | Target |\n" + "|---" * 7 + "|"
)


def speed(contest: Contest, result: Measured) -> str:
    if contest.rounds:
        return f"{sum(result.seconds):.1f} s in all"
    if contest.amount is None:
        return f"{result.median:.3g} s"
    amount, unit = contest.amount
    throughput = amount / result.median
    decimals = 1 if throughput < 100 else 0
    return f"{throughput:,.{decimals}f} {unit}/s"


def rows(contest: Contest, results: dict[str, Measured], limits: Limits) -> tuple[list[str], bool]:
    """One line for each rival, and whether every target was met."""
    lines, all_met, ours = [], True, results[OURS]
    least = limits.least_seconds(contest.flops, contest.weight_bytes)
    for name, result in results.items():
        (speedup, spread), verdicts = ratio(result, ours), {}
        if name in contest.targets:
            verdicts[f"{contest.targets[name]:g}x"] = speedup >= contest.targets[name]
            if contest.lean:
                verdicts["memory"] = ours.peak_bytes <= result.peak_bytes
        if name == OURS and contest.of_peak and limits.rated:
            reached = contest.flops / result.median / limits.rated
            verdicts[f"{contest.of_peak:.0%} of rated FLOPs ({reached:.1%})"] = reached >= contest.of_peak
        all_met &= all(verdicts.values())
        target = ", ".join(f"{what} {'met' if met else 'MISSED'}" for what, met in verdicts.items())
        share = f"{least / result.median:.0%}" if least else ""
        peak = "" if contest.commands else f"{result.peak_bytes / 2**20:,.0f}"
        cells = (name, speed(contest, result), share, peak, "" if name == OURS else spread, target)
        lines.append(f"| {contest.title if name == OURS else ''} | {' | '.join(cells)} |")
    return lines, all_met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--data", type=Path, default=Path("data"), help="the folder of public data")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="cuda runs in bfloat16")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    parts = args.parts or [part for part in PARTS if args.device == "cpu" or part not in CPU_ONLY]
    if unknown := set(parts) - set(PARTS):
        parser.error(f"{min(unknown)} is not one of {', '.join(PARTS)}")
    device, dtype = torch.device(args.device), torch.bfloat16 if args.device == "cuda" else torch.float32
    limits, notes, all_met = Limits.measure(device, dtype), [], True
    print(f"{machine(device)}, transformers {version('transformers')}")
    print(f"Measured limits: {limits.flops / 1e9:,.0f} GFLOP/s and {limits.bytes / 1e9:,.1f} GB/s\n\n{HEADER}")
    with TemporaryDirectory() as scratch:
        setting = Setting(device, dtype, torch.get_num_threads(), args.data.resolve(), Path(scratch))
        for part in filter(WORKLOADS.__contains__, parts):
            try:
                contests = WORKLOADS[part](setting)
            except FileNotFoundError as error:
                notes.append(f"{part} did not run: {error.filename} is missing. Name its folder with DATA= or --data.")
                continue
            for contest in contests:
                results, answers = hold(contest, setting, args.rounds)
                notes.append(f"{contest.title}: {contest.judge(answers)}")
                lines, met = rows(contest, results, limits)
                all_met &= met
                print(*lines, sep="\n", flush=True)
    print("", *(f"- {note}" for note in notes), sep="\n", flush=True)
    if "saving" in parts:
        saving.report(device, args.rounds)
    if "commands" in parts:
        all_met &= commands.report()
    print("\nThe outputs agree.", "Every target was met." if all_met else "Some targets were MISSED.")


if __name__ == "__main__":
    main()
