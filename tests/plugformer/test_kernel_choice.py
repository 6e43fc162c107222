"""`describe` names the kernels that a run then records."""

import json

import pytest

from support.runs import TINY, json_lines, result


@pytest.mark.parametrize(
    ("overrides", "kernel"),
    [
        (["task=copy", "train.length=100", "attention=differential"], "flash: fused CPU kernel"),
        (["task=copy", "train.length=20", "modifiers.soft_cap=true"], "flash: tiles, for score_mod"),
        (["data=jsonl", "data.path=documents.jsonl", "train.length=300", "backend=flash"], "flash: tiles, for a mask"),
        (["data=jsonl", "data.path=documents.jsonl", "train.length=300"], "sparse: blocks"),
    ],
)
def test_describe_names_the_kernel_that_training_uses(cli, overrides, kernel):
    json_lines("documents.jsonl", ({"text": " ".join(str(n**power) for power in range(2, 12))} for n in range(2, 200)))
    run = (*TINY, *overrides, "train.batch_size=2", "train.steps=1")
    (described,) = json.loads(cli("describe", *run, "--json").out)["kernels"].values()
    cli("train", *run, "out=run")
    assert [described["kernel"]] == result("run")["kernels"] == [kernel]
