"""What the check for overlap adds to the first start of `plugformer train`, on a generated corpus. Not for Windows.

    python benchmarks/overlap.py FOLDER_OF_TEXT [--megabytes 500] [--rounds 3] [--form text|jsonl|tokens] [OVERRIDE ...]

The corpus is of words drawn from the folder's, and one document in fifty is a copy of an earlier one. A start is all
that the command does before its first step, from an empty cache. Its CPU time is taken with and without the check.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

COPIES, WORDS_PER_DOCUMENT = 0.02, 400
FORMS = {
    "text": ["data=text", "data.path=corpus.txt"],
    "jsonl": ["data=jsonl", "data.path=corpus.jsonl"],
    "tokens": ["data=tokens", "data.path=corpus.bin", "vocab_size=65536"],
}
START = """
import sys
from plugformer.composition.config import configure
from plugformer.training.job import Job
from plugformer.training.setup.splits import Splits

if sys.argv[1] == "unchecked":  # allow_overlap=true would still search the data, for the checkpoint's sketch
    Splits._guarded = lambda self, name, data: data
Job.prepare(configure(sys.argv[2:]))
"""


def documents(words: int) -> Iterator[np.ndarray]:
    """Without end, each as indices of words. A copy may be of any document before it."""
    choices = np.random.default_rng(0)
    for number in range(1, sys.maxsize):
        seed = choices.integers(number) if choices.random() < COPIES else number
        yield np.random.default_rng(seed).integers(words, size=WORDS_PER_DOCUMENT)


def write_corpus(path: Path, folder: Path, size: int) -> None:
    words = np.array([word for file in sorted(folder.iterdir()) for word in file.read_text("utf-8").split()], object)
    vocabulary: dict[str, int] = {}
    ids = np.array([vocabulary.setdefault(word, len(vocabulary)) % 2**16 for word in words], np.uint16)
    with path.open("wb") as file:
        for document in documents(len(words)):
            if file.tell() >= size:
                return
            if path.suffix == ".bin":
                file.write(ids[document].tobytes())
            else:
                text = " ".join(words[document])
                file.write(f"{json.dumps({'text': text}) if path.suffix == '.jsonl' else text}\n".encode())


def start(way: str, overrides: list[str], folder: str) -> tuple[float, float]:
    """The CPU seconds and the peak resident megabytes of one start."""
    with tempfile.TemporaryDirectory(dir=folder) as cache:
        command, environment = [sys.executable, "-c", START, way, *overrides], {**os.environ, "PLUGFORMER_CACHE": cache}
        _, status, usage = os.wait4(subprocess.Popen(command, cwd=folder, env=environment).pid, 0)
    if status:
        sys.exit(1)
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def compare(form: str, options: argparse.Namespace) -> str:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, FORMS[form][1].partition("=")[2])
        with ProcessPoolExecutor(1) as writer:  # so that this process, which each start is forked from, stays small
            writer.submit(write_corpus, path, options.folder, options.megabytes * 10**6).result()
        overrides = [*FORMS[form], *options.overrides]
        rounds = [[start(way, overrides, folder) for way in ("unchecked", "checked")] for _ in range(options.rounds)]
    (before, memory_before), (after, memory_after) = np.median(rounds, 0)
    added = [checked[0] / unchecked[0] - 1 for unchecked, checked in rounds]
    spread = f"{statistics.median(added):.1%} ({min(added):.1%} to {max(added):.1%})"
    return f"| {form} | {before:.1f} s | {after:.1f} s | {spread} | {memory_before:.0f} MB | {memory_after:.0f} MB |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--megabytes", type=int, default=500)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--form", choices=FORMS, default="text")
    options = parser.parse_intermixed_args()
    print("| Form | Start, unchecked | Checked | Added | Memory, unchecked | Checked |\n|---" + "|---:" * 5 + "|")
    print(compare(options.form, options))
