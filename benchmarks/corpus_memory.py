"""Peak memory of `plugformer train` on a 50 MB and a 500 MB corpus, from a cold token cache. Linux only.

    python benchmarks/corpus_memory.py [FORM ...] [OVERRIDE ...]

It gives the most that was resident, and of that the most that was not mapped from files.
"""

import gzip
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

MEGABYTES = (50, 500)
RUN = ["data.validation=0.0001", "dim=64", "depth=2", "train.steps=20", "device=cpu"]


def documents(size: int) -> Iterator[str]:
    """So many bytes of them. Each is another stretch of one long text, which no compressor's window can hold."""
    generator = random.Random(0)
    words = ["".join(generator.choices("abcdefghijklmnopqrstuvwxyz", k=generator.randint(1, 9))) for _ in range(50_000)]
    text = " ".join(generator.choices(words, k=2_000_000))
    for _ in range(size // 2000):
        yield text[(start := generator.randrange(len(text) - 2000)) : start + 2000]


def write_text(path: Path, size: int) -> None:
    with path.open("w") as file:
        file.writelines(f"{text}\n" for text in documents(size))


def write_gzip(path: Path, size: int) -> None:
    with gzip.open(path, "wt", compresslevel=1) as file:
        file.writelines(json.dumps({"text": text}) + "\n" for text in documents(size))


def write_array(path: Path, size: int) -> None:
    path.write_text(json.dumps([{"text": text} for text in documents(size)]))


def write_parquet(path: Path, size: int) -> None:
    """Uncompressed, so that the file has the size; and as one group of rows, which is the hardest to stream."""
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.table({"text": list(documents(size))}), path, compression="none")


def write_tokens(path: Path, size: int) -> None:
    import numpy

    numpy.random.default_rng(0).integers(1000, size=size // 2, dtype="uint16").tofile(path)


FORMS: dict[str, tuple[str, Callable[[Path, int], None], list[str]]] = {
    "text": ("corpus.txt", write_text, ["data=text"]),
    "gzip": ("corpus.jsonl.gz", write_gzip, ["data=jsonl"]),
    "array": ("corpus.json", write_array, ["data=jsonl"]),
    "parquet": ("corpus.parquet", write_parquet, ["data=parquet"]),
    "tokens": ("corpus.bin", write_tokens, ["data=tokens", "vocab_size=1000"]),
}


def peaks(form: str, megabytes: int, overrides: list[str]) -> list[int]:
    name, write, keys = FORMS[form]
    with tempfile.TemporaryDirectory() as folder:
        with ProcessPoolExecutor(1) as writer:  # so that this process, which the run is forked from, stays small
            writer.submit(write, Path(folder, name), megabytes * 10**6).result()
        command = [sys.executable, "-m", "plugformer", "train", *RUN, *keys, f"data.path={name}", *overrides]
        environment = {**os.environ, "PLUGFORMER_CACHE": folder}
        process, found = subprocess.Popen(command, cwd=folder, env=environment, stdout=sys.stderr), [0, 0]
        while process.poll() is None:
            if now := re.findall(r"(?:VmHWM|RssAnon):\s+(\d+) kB", Path(f"/proc/{process.pid}/status").read_text()):
                found = [max(peak, 1024 * int(size)) for peak, size in zip(found, now, strict=True)]
            time.sleep(0.02)
        if process.returncode:
            sys.exit(process.returncode)
        return found


if __name__ == "__main__":
    overrides = [word for word in sys.argv[1:] if "=" in word]
    print("| Form | Resident, 50 MB | 500 MB | Ratio | Not mapped, 50 MB | 500 MB | Ratio |\n|---" + "|---:" * 6 + "|")
    for form in [word for word in sys.argv[1:] if "=" not in word] or FORMS:
        pairs = zip(*(peaks(form, megabytes, overrides) for megabytes in MEGABYTES), strict=True)
        cells = (f"{small / 1e6:.0f} MB | {large / 1e6:.0f} MB | {large / small:.2f}" for small, large in pairs)
        print(f"| {form} | {' | '.join(cells)} |", flush=True)
