"""Peak memory of `plugformer train` on a 50 MB and a 500 MB corpus, from a cold token cache. Linux only.

It samples the process's anonymous resident memory, which leaves out pages mapped from files. Further arguments are
overrides, such as tokenizer=bpe.
"""

import os
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MEGABYTES = (50, 500)
RUN = ["data=text", "data.validation=0.0001", "dim=64", "depth=2", "train.steps=20", "device=cpu"]


def write_corpus(path: Path, megabytes: int) -> None:
    generator = random.Random(0)
    words = ["".join(generator.choices("abcdefghijklmnopqrstuvwxyz", k=generator.randint(1, 9))) for _ in range(50_000)]
    lines = [" ".join(generator.choices(words, k=100)) + ".\n" for _ in range(5_000)]
    with path.open("w") as file:
        while file.tell() < megabytes * 10**6:
            file.write("".join(generator.choices(lines, k=1_000)))


def peak_bytes(megabytes: int, overrides: list[str]) -> int:
    with tempfile.TemporaryDirectory() as folder:
        write_corpus(Path(folder, "corpus.txt"), megabytes)
        command = [sys.executable, "-m", "plugformer", "train", *RUN, "data.path=corpus.txt", "out=run", *overrides]
        process = subprocess.Popen(command, cwd=folder, env={**os.environ, "PLUGFORMER_CACHE": folder})
        peak = 0
        while process.poll() is None:
            if found := re.search(r"RssAnon:\s+(\d+) kB", Path(f"/proc/{process.pid}/status").read_text()):
                peak = max(peak, 1024 * int(found[1]))
            time.sleep(0.02)
        if process.returncode:
            sys.exit(process.returncode)
        return peak


if __name__ == "__main__":
    peaks = [peak_bytes(megabytes, sys.argv[1:]) for megabytes in MEGABYTES]
    for megabytes, peak in zip(MEGABYTES, peaks, strict=True):
        print(f"{megabytes:>4} MB of text: {peak / 1e6:.0f} MB at the peak, {peak / peaks[0]:.2f}x")
