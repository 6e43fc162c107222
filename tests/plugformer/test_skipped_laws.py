"""A law that did not run is never reported as passed: by the command, by the pytest recipe, or by these tests."""

import json
import runpy
from dataclasses import replace

import pytest

import plugformer
from plugformer.components.scans import Chunked
from plugformer.conformance import CheckSkipped, checks, model_laws
from plugformer.conformance.selection import OWN_LAWS
from plugformer.registry.discovery import load_file
from support.kit import assert_laws_hold

pytestmark = pytest.mark.usefixtures("registry")

BRIEF = ("architecture=decoder_only", "backend=flash")
PACKAGE = """
import plugformer
from plugformer.components.scans import Chunked


class Sound(Chunked):
    pass


class Idle(plugformer.Importer):
    def declines(self, source):
        return "always"

    def open(self, source):
        raise NotImplementedError


class NeedsAnOption(plugformer.Pattern):
    def __init__(self, *, size: int):
        self.size = size

    def allows(self, query, key):
        return query // self.size == key // self.size


@plugformer.hookimpl
def plugformer_register(registry):
    registry.add("scan", "sound", Sound)
    registry.add({})
"""


class Never(Chunked):
    def declines(self, recurrence):
        return "not on this machine"


@pytest.fixture
def never():
    plugformer.register("scan", "never", Never)
    return checks("scan=never")


def test_our_own_tests_show_a_skip_and_fail_if_a_part_has_nothing_else(never):
    sound = checks("importer=huggingface")
    assert_laws_hold(sound)
    with pytest.raises(pytest.skip.Exception, match="not on this machine"):
        assert_laws_hold(never + sound)
    for nothing in (never, []):
        with pytest.raises(AssertionError, match="No check ran in full"):
            assert_laws_hold(sound, nothing)
    with pytest.raises(CheckSkipped):  # as a test would that ignored the reason
        never[0]()


@pytest.mark.filterwarnings("ignore::plugformer.conformance.CheckSkipped")
def test_a_new_plugins_tests_show_a_skip_and_fail_if_there_is_nothing_else(cli, tmp_path, never):
    cli("new-plugin", "my-part", "--kind", "norm")
    load_file((tmp_path / "my-part/src/my_part/__init__.py").rename(tmp_path / "my_part.py"))  # as if installed
    tests = runpy.run_path(tmp_path / "my-part/tests/test_conformance.py")
    tests["test_not_every_check_is_skipped"]()
    with pytest.raises(pytest.skip.Exception, match="not on this machine"):
        tests["test_conformance"](never[0])
    tests["CHECKS"][:] = never
    with pytest.raises(AssertionError):
        tests["test_not_every_check_is_skipped"]()


def test_the_command_fails_a_part_whose_checks_were_all_skipped(cli, never):
    assert "FAILED scan=never: no check ran in full" in cli("check", "scan=never", status=1).out


def test_a_part_that_could_not_be_checked_fails_its_package(cli, tmp_path):
    (tmp_path / "mine.py").write_text(PACKAGE.format('"pattern", "blocks", NeedsAnOption'))
    printed = cli("check", "--plugin", "mine.py", status=1).out
    assert "scan=sound: 2 checks passed" in printed and "FAILED pattern=blocks: no check ran" in printed


def test_a_part_to_which_no_law_applies_is_refused():
    with pytest.raises(plugformer.ConfigError, match="decoding=beam fits no composition"):
        checks("decoding=beam", "architecture=encoder_only")


def test_a_kind_without_laws_is_reported_as_unchecked(cli, tmp_path, monkeypatch):
    monkeypatch.delitem(OWN_LAWS, "family")
    assert [check.run() for check in checks("family=llama")] == ["nothing is checked for this kind."]
    assert cli("check", "family=llama", status=1).out == "family=llama: nothing is checked for this kind.\n"
    (outcome,) = json.loads(cli("check", "family=llama", "--json", status=1).out)
    assert outcome["passed"] == 0 and outcome["skipped_checks"]

    monkeypatch.delitem(OWN_LAWS, "importer")
    (tmp_path / "mine.py").write_text(PACKAGE.format('"importer", "idle", Idle'))
    assert "importer=idle: nothing is checked" in cli("check", "--plugin", "mine.py").out


def test_a_kind_of_the_model_without_laws_of_its_own_gets_the_general_ones(monkeypatch):
    monkeypatch.delitem(OWN_LAWS, "pattern")
    found = checks("pattern=local", *BRIEF)
    assert {check.law.number for check in found} == {None, *range(1, 8)}
    unnumbered = {check.law.name for check in found if check.law.number is None}
    assert unnumbered <= {"bidirectional", "precision", "training", "replay"}


def test_a_law_with_nothing_to_compare_is_skipped_or_not_made(monkeypatch):
    assert "declarations" not in {check.law.name for check in checks("attention=short_conv", *BRIEF)}
    found = {check.law.name: check for check in checks("modifier=sinks", *BRIEF)}
    plain = replace(found["effect"].subject, overrides=BRIEF)
    assert "no modifier" in replace(found["effect"], subject=plain).run()
    monkeypatch.setattr(model_laws, "plain_backends", lambda registry: {"reference": None})
    assert "no backend but" in found["backends"].run()
