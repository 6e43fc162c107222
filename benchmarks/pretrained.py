"""Published models on public data through the command line, and the memory that loading them takes.

    python benchmarks/pretrained.py [--data FOLDER] [memory] [sentiment] [similarity] [translation] [summary]

The folder holds sst2/dev.tsv, stsb/dev.csv, multi30k/val.en and multi30k/val.de.
"""

import argparse
import csv
import json
import subprocess
import sys
import tempfile
from pathlib import Path

ARTICLE = (
    "The town council voted on Tuesday to reopen the old railway bridge as a path for walkers and cyclists. The "
    "bridge has been closed since a flood damaged two of its piers eleven years ago. Engineers told the meeting that "
    "repairs would take eighteen months and cost about four million pounds, half of which will come from a national "
    "transport fund. Shop owners on the north bank welcomed the decision, saying that trade had fallen by a third "
    "since the closure. Some residents objected that the money would be better spent on the town's two primary "
    "schools. Work is expected to begin in the spring, and a ferry will run until the bridge opens."
)
LOADING = """
import sys, plugformer
from transformers import AutoConfig, AutoTokenizer

def status(key):
    return next(int(line.split()[1]) * 1024 for line in open("/proc/self/status") if line.startswith(key))

plugformer.build("depth=1")
before = status("VmRSS")
model = plugformer.load(sys.argv[1])
size, peak = sum(weight.nbytes for weight in model.parameters()), status("VmHWM") - before
print(f"{sys.argv[1]}: {size / 2**20:.0f} MiB of weights, peak {peak / 2**20:.0f} MiB, {peak / size:.2f}x")
"""


def results(command, model, lines, *arguments):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "input.txt")).write_text("\n".join(lines), encoding="utf-8")
        call = [sys.executable, "-m", "plugformer", command, f"pretrained={model}", "precision=float32", *arguments]
        printed = subprocess.run([*call, "--input", path, "--json"], check=True, stdout=subprocess.PIPE).stdout
    return [json.loads(line) for line in printed.splitlines()]


def memory(data):
    """Linux only."""
    for model in ("openai-community/gpt2", "EleutherAI/pythia-70m", "sentence-transformers/all-MiniLM-L6-v2"):
        subprocess.run([sys.executable, "-c", LOADING, model], check=True)


def sentiment(data):
    rows = [line.split("\t") for line in (data / "sst2/dev.tsv").read_text("utf-8").splitlines()]
    rows.sort(key=lambda row: len(row[0]))  # less padding
    found = results("predict", "distilbert/distilbert-base-uncased-finetuned-sst-2-english", [row[0] for row in rows])
    right = sum((result["label"] == "POSITIVE") == (row[1] == "1") for result, row in zip(found, rows, strict=True))
    print(f"SST-2: {right} of {len(rows)} right")


def similarity(data):
    from scipy.stats import spearmanr

    with (data / "stsb/dev.csv").open(encoding="utf-8", newline="") as file:
        rows = sorted(csv.reader(file), key=lambda row: len(row[0]))
    found = results("predict", "sentence-transformers/all-MiniLM-L6-v2", [f"{a}\t{b}" for a, b, _ in rows])
    print(f"STS-B: Spearman {spearmanr([r['similarity'] for r in found], [float(row[2]) for row in rows])[0]:.4f}")


def translation(data):
    from sacrebleu import corpus_bleu

    english, german = ((data / f"multi30k/val.{code}").read_text("utf-8").splitlines()[:200] for code in ("en", "de"))
    for decoding in ("greedy", "beam"):
        settings = (f"decoding={decoding}", "max_new_tokens=80", "--prefix", "translate English to German: ")
        found = results("generate", "google-t5/t5-small", english, *settings)
        print(
            f"Multi30k, {decoding}: sacreBLEU {corpus_bleu([result['text'] for result in found], [german]).score:.2f}"
        )


def summary(data):
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    name = "facebook/bart-large-cnn"
    (ours,), tokenizer = results("generate", name, [ARTICLE]), AutoTokenizer.from_pretrained(name)
    theirs = AutoModelForSeq2SeqLM.from_pretrained(name).generate(**tokenizer(ARTICLE, return_tensors="pt"))[0]
    same = ours["tokens"] == theirs[1:].tolist() and ours["text"] == tokenizer.decode(theirs, skip_special_tokens=True)
    print(f"{name}: {len(ours['tokens'])} tokens, {'the same as' if same else 'UNLIKE'} transformers: {ours['text']}")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (memory, sentiment, similarity, translation, summary)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help="all of them by default")
    parser.add_argument("--data", type=Path, default=Path("data"))
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"{min(unknown)} is not one of {', '.join(parts)}")
    if {"sentiment", "similarity", "translation"} & set(arguments.parts or parts) and not arguments.data.is_dir():
        parser.error(f"there is no folder {arguments.data}; name the data's folder with --data")
    for chosen in arguments.parts or parts:
        parts[chosen](arguments.data)
        sys.stdout.flush()
