"""The laws on CUDA in float32 and bfloat16, then the GPU benchmarks, into one Markdown report."""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

import torch
from measuring import machine

ROOT = Path(__file__).resolve().parents[1]
WORKERS = 8
"""The tests' models are tiny, and most of their time goes to compiling, so several share the GPU."""
TESTS = ["-m", "pytest", "-q", "-k", "cuda", "-m", "not hub and not install", "--dist", "worksteal", "--tb=short"]
SPEED = ["benchmarks/speed.py", "--device", "cuda"]
STEPS = {
    "Laws and tests": [*TESTS, "-n", str(min(WORKERS, os.cpu_count() or 1))],
    "Attention": ["benchmarks/attention.py", "--suite", "cuda"],
    "Decoding": [*SPEED, "gpt2"],
    "Training": [*SPEED, "step", "step-compiled"],
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default=Path("runs/gpu-check.md"))
    parser.add_argument("--data", type=Path, default=Path("data"), help="the folder of public data")
    args = parser.parse_args()
    report, steps = args.report, dict(STEPS)
    if not torch.cuda.is_available():
        print("gpu-check needs a GPU, and PyTorch finds none here. Nothing was checked.", file=sys.stderr)
        return 1
    report.parent.mkdir(parents=True, exist_ok=True)
    text, failed = f"# GPU check\n\n{machine(torch.device('cuda'))}\n", False
    if args.data.is_dir():
        steps["Published models"] = [*SPEED, "--data", str(args.data.resolve()), "t5", "minilm"]
    else:
        text += f"\nt5-small and MiniLM did not run, since there is no folder {args.data}.\n"
    for title, arguments in steps.items():
        print(f"{title} ...", flush=True)
        started = time.perf_counter()
        done = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)
        failed = failed or bool(done.returncode)
        verdict = f"{'FAILED' if done.returncode else 'passed'} in {time.perf_counter() - started:.0f} s"
        text += f"\n## {title}: {verdict}\n\n```\n{done.stdout}{done.stderr if done.returncode else ''}```\n"
        report.write_text(text, encoding="utf-8")  # after each step, so that a run cut short leaves what it found
    print(text, f"The report is in {report}", sep="\n")
    return int(failed)


if __name__ == "__main__":
    raise SystemExit(main())
