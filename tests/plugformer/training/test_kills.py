import json
import os
import signal
import subprocess
import sys

from support import killer
from support.runs import TINY, assert_same_weights, result, reviews, table


def test_twenty_kills_change_no_bit(tmp_path):
    table(tmp_path / "reviews.tsv", reviews())
    keys = ["task=classify", "data=tsv", "data.path=reviews.tsv", "dropout=0.1", "optimizer=muon", "train.steps=199"]
    command = [sys.executable, "-P", killer.__file__, *TINY, *keys, "train.batch_size=4"]
    subprocess.run(command, cwd=tmp_path, env={**os.environ, "OMP_NUM_THREADS": "1"}, check=True, timeout=600)
    kills = json.loads((tmp_path / "kills.json").read_text())
    assert [kill["status"] for kill in kills] == [-signal.SIGKILL] * 20
    assert any(".partial" in kill["state"] for kill in kills), "no kill fell inside a save"
    assert len({kill["state"][-1] for kill in kills if kill["state"]}) > 3, "the kills all fell at one step"
    assert_same_weights(tmp_path / "unbroken", tmp_path / "killed")
    assert result(tmp_path / "killed")["curve"] == result(tmp_path / "unbroken")["curve"]
