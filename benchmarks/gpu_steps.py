"""The steps of `make gpu-check`, in order of worth. The first ten minutes go to what a simulated card cannot show."""

import os
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

WORKERS = 8
"""The tests' models are tiny, and most of their time goes to compiling, so several share the GPU."""
CONTRACT = ("tests/examples", *(f"tests/components/test_{name}.py" for name in ("context", "modifiers", "score_mod")))
GRID = ("tests/components/test_laws.py", "tests/plugins/test_backends.py")
CHECK = ("-m", "plugformer", "check", "device=cuda")
FIRST = ("paths", "graphs", "mfu", "kernels", "fla")
"""With the time that each gets to stop, these fit in ten minutes. Only `fla` needs more than plugformer does."""
SPEED = ("benchmarks/speed.py", "--device", "cuda")


@dataclass(frozen=True)
class Step:
    name: str
    arguments: tuple[str, ...]
    """Python's."""
    minutes: float
    """After this long it is stopped, so that the later steps still run."""
    modules: tuple[str, ...] = ()
    files: tuple[Path, ...] = ()
    models: tuple[str, ...] = ()
    gpus: int = 1
    markdown: bool = True
    """Whether what it prints can go into the report as it is."""

    def obstacle(self, gpus: int) -> str | None:
        """Why it cannot run on this machine, or None."""
        if gpus < self.gpus:
            return f"it needs {self.gpus} GPUs, and there is {gpus}"
        if missing := [module for module in self.modules if not _installed(module)]:
            return f"{missing[0]} is not installed"
        if absent := [file for file in self.files if not file.exists()]:
            return f"{absent[0].name} is not in {absent[0].parent}. Name the folder of public data with DATA= or --data"
        if unfetched := [model for model in self.models if not _cached(model)]:
            return f"{unfetched[0]} is not in the Hugging Face cache. Fetch it with `hf download {unfetched[0]}`"
        return None


def steps(data: Path, small: bool = False) -> list[Step]:
    """`small` is for a simulated card."""

    def cases(name: str, minutes: float, only: str, modules: tuple[str, ...] = ()) -> Step:
        return Step(name, (*CHECK, "precision=auto", "--only", only), minutes, modules)

    def tests(name: str, minutes: float, *chosen: str) -> Step:
        workers: tuple[str, ...] = ()
        if _installed("xdist"):
            workers = ("-n", str(min(WORKERS, os.cpu_count() or 1)), "--dist", "worksteal")
        selection = ("-k", "cuda", "-m", "not hub and not install", "--continue-on-collection-errors")
        arguments = ("-m", "pytest", "-q", "--tb=short", *selection, *workers, *chosen)
        return Step(name, arguments, minutes, ("pytest",), markdown=False)

    def published(name: str, model: str, file: str) -> Step:
        return Step(name, (*SPEED, "--data", str(data), name), 4, ("transformers",), (data / file,), (model,))

    size = ["--small"] if small else []
    return [
        cases("paths", 1.75, "fast path"),
        cases("graphs", 1, "generate"),
        Step("mfu", ("benchmarks/gpu_runs.py", *size), 2),
        cases("kernels", 1.25, "flash "),
        cases("fla", 3, "scan fla", ("fla", "triton")),
        cases("scans", 8, "wider scan by fla", ("fla", "triton")),
        Step("check", CHECK, 12),
        tests("tests", 6, *(f"--ignore={path}" for path in (*CONTRACT, *GRID))),
        tests("contract", 6, *CONTRACT),
        Step("ranks", ("benchmarks/two_gpus.py", "ranks"), 5, gpus=2),
        Step("sweep", ("benchmarks/two_gpus.py", "sweep"), 3, gpus=2),
        tests("grid", 10, *GRID),
        Step("decoding", (*SPEED, "gpt2"), 6, ("transformers",)),
        Step("replays", ("benchmarks/gpu_graphs.py", "losses", *size), 3),
        Step("demo", ("benchmarks/gpu_graphs.py", "demo", *size), 6),
        Step("llama", ("benchmarks/gpu_runs.py", "--compiled", *size), 8),
        Step("attention", ("benchmarks/attention.py", "--suite", "cuda"), 4),
        Step("training", (*SPEED, "step", "step-compiled"), 10, ("transformers",)),
        Step("ideas", ("benchmarks/ideas.py", "--device", "cuda"), 5),
        published("t5", "google-t5/t5-small", "multi30k/val.en"),
        published("minilm", "sentence-transformers/all-MiniLM-L6-v2", "stsb/dev.csv"),
    ]


def _installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ModuleNotFoundError:  # the package above it
        return False


def _cached(model: str) -> bool:
    from huggingface_hub import try_to_load_from_cache

    return isinstance(try_to_load_from_cache(model, "model.safetensors"), str)
