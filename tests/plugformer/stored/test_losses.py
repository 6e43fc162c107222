"""Users' runs are reused while `RESULTS_VERSION` stays, so nothing may move under it. See `tests/stored/losses.py`."""

import json
from contextlib import chdir

import pytest
from stored import losses

from plugformer.identity.code import RESULTS_VERSION

STORED = json.loads(losses.TABLE.read_text())


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    with chdir(folder := tmp_path_factory.mktemp("losses")):
        losses.write_data()
    return folder


def test_the_table_belongs_to_this_version():
    assert STORED["results_version"] == RESULTS_VERSION, "Run tests/stored/losses.py."
    assert list(STORED["results"]) == [*losses.COMMANDS, "defaults"], "Run tests/stored/losses.py."


@pytest.mark.parametrize("command", losses.COMMANDS)
def test_a_new_run_gives_the_stored_results(command, data):
    with chdir(data):
        now, stored = losses.results_of(command), STORED["results"][command]
    assert now.keys() >= stored.keys()
    assert losses.moved(stored, now) == {}, losses.MOVED


def test_the_defaults_are_the_stored_ones():
    assert losses.moved(STORED["results"]["defaults"], losses.defaults()) == {}, losses.MOVED


@pytest.mark.parametrize("change", [{"loss": 2.001}, {"default": "True"}])
def test_a_moved_result_is_stored_only_under_a_new_version(tmp_path, monkeypatch, change):
    table, first = tmp_path / "losses.json", {"loss": 2.0, "default": "False"}
    losses.store({"a": first}, table)
    losses.store({"a": first | {"loss": 2.0001}, "b": first}, table)
    with pytest.raises(SystemExit, match="replace RESULTS_VERSION"):
        losses.store({"a": first | change}, table)
    assert json.loads(table.read_text())["results"] == {"a": first, "b": first}
    monkeypatch.setattr(losses, "RESULTS_VERSION", "later")
    losses.store({"a": first | change}, table)
    assert json.loads(table.read_text()) == {"results_version": "later", "results": {"a": first | change}}
