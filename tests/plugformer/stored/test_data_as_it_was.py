"""A format 1 run resumes on the split that it began with. The hashes are those that its release gave these files."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from plugformer.composition.config import configure
from plugformer.stored.format_1 import upgrade_run
from plugformer.training.job import Job
from support.runs import TINY, job, json_lines, write

RECORD = Path(__file__).parents[2] / "stored/format-1-last/finished/run.json"
SPLIT = "training on train.bin, and validating on val.bin."
IDS = "vocab_size=300"
RUNS = {
    "a folder with a test file": ("data=text data.path=texts", [], "bb5bad09914fdb0a"),
    "copies": ("task=classify data=jsonl data.path=twice.jsonl", [], "1024ecfd65a23828"),
    "records as prose": ("data=text data.path=twice.jsonl", [], "68992a09809f00f7"),
    "tokens that were split by name": (f"data=tokens data.path=val {IDS}", [f"val: {SPLIT}"], "b5c1b5b9870beca7"),
    "tokens that were not": (f"data=tokens data.path=devel {IDS}", [], "208a7c772bee99aa"),
    "a mixture of both": (
        f"data=mixture data.sources.a.path=val data.sources.b.path=devel {IDS}",
        [f"a: val: {SPLIT}"],
        "7fd9a6587943f4c6",
    ),
}


def write_data():
    for name, start in (("train", 0), ("test", 500)):
        write(f"texts/{name}.txt", " ".join(map(str, range(start, start + 200))))
    json_lines("twice.jsonl", [{"text": f"row {n}", "label": n % 2} for n in range(40)] * 2)
    for held_out in ("val", "devel"):
        Path(held_out).mkdir()
        np.arange(200, dtype="<u2").tofile(f"{held_out}/train.bin")
        np.arange(299, 99, -1, dtype="<u2").tofile(f"{held_out}/{held_out}.bin")


@pytest.mark.parametrize("name", RUNS)
def test_pinned_settings_give_the_stored_hash(name, workplace):
    write_data()
    command, notes, stored_hash = RUNS[name]
    config, record = configure([*TINY, *command.split()]), json.loads(RECORD.read_text())
    record["run"] |= {"task": config.run.task.to_data(), "data": config.run.data.to_data()}
    record["run"]["data"].pop("as_is", None)
    pinned = upgrade_run(record | {"notes": notes})["pinned_settings"]
    pinned = {key: value for key, value in pinned.items() if key not in ("start_token", "eos")}  # of another tokenizer
    assert Job.prepare(replace(config, experiment=pinned)).data_hash[:16] == stored_hash
    if name != "records as prose":  # a new run reads them otherwise, and says so in its hash
        assert (job(*command.split()).data_hash[:16] == stored_hash) == (name == "tokens that were split by name")
