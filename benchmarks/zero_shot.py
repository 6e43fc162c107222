"""Our adapter against the harness's own `hf` model, on the same requests. It fails if a score differs.

    python benchmarks/zero_shot.py TASKS_FOLDER TASK [TASK ...] [--limit 200]

The time is that of the harness's `evaluate`, without loading. `hf` is given the best of several batch sizes.
"""

import argparse
import math
import time
from typing import Any

from lm_eval import evaluate
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from plugformer.harness import HarnessModel

MODELS = ("EleutherAI/pythia-70m", "openai-community/gpt2")
BATCH_SIZES, ROUNDS = (1, 8, 32), 2


def timed(model: Any, tasks: Any, limit: int | None) -> tuple[float, dict[str, float]]:
    started = time.perf_counter()
    results = evaluate(model, tasks, limit, bootstrap_iters=0, log_samples=False)["results"]
    named = {f"{task}/{key}": value for task, figures in results.items() for key, value in figures.items()}
    scores = {name.removesuffix(",none"): v for name, v in named.items() if "," in name and "stderr" not in name}
    return time.perf_counter() - started, scores


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder")
    parser.add_argument("tasks", nargs="+")
    parser.add_argument("--limit", type=int)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    tasks = TaskManager(include_path=args.folder).load(args.tasks)
    for task in tasks["tasks"].values():
        task.set_config("num_fewshot", 0)
    for name in MODELS:
        rivals = {"ours": HarnessModel(name, device=args.device, dtype="float32")}
        rivals |= {f"hf, batch {n}": HFLM(name, device=args.device, dtype="float32", batch_size=n) for n in BATCH_SIZES}
        rounds = [{label: timed(model, tasks, args.limit) for label, model in rivals.items()} for _ in range(ROUNDS)]
        for label, (_, scores) in rounds[0].items():
            figures = ", ".join(f"{metric} {value:.4f}" for metric, value in scores.items())
            print(f"| {name} | {label} | {min(each[label][0] for each in rounds):.1f} s | {figures} |", flush=True)
            if not all(math.isclose(value, rounds[0]["ours"][1][key], rel_tol=1e-3) for key, value in scores.items()):
                raise SystemExit("The scores differ.")
