"""The manual's examples run, and its links and catalogue are current. The tutorial runs with the install tests."""

import re
import shlex
from pathlib import Path

import pytest
import torch

import plugformer
from plugformer.conformance import composition_checks
from support import assert_close
from support.peers import both, inputs, tiny

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.S)


def test_the_catalogue_is_current(cli):
    assert (ROOT / "docs/components.md").read_text() == cli("list", "--markdown").out, "run `make catalogue`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)[^)]*\)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("page", ["docs/configuration.md", "docs/attention.md"])
def test_commands_run(cli, page):
    for line in blocks(page, "sh")[0].replace("\\\n", " ").splitlines():
        assert cli(*shlex.split(line)[1:]).out


def test_the_experiment_file_composes(cli, tmp_path):
    (tmp_path / "conf/experiment").mkdir(parents=True)
    (tmp_path / "conf/experiment/windows.yaml").write_text(blocks("docs/configuration.md", "yaml")[0])
    assert "local (window=16)" in cli("describe", "-m", "--config-dir", "conf", "experiment=windows").out


def test_the_python_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(blocks("docs/architecture.md", "python")[0], names := {})
    assert len(names["results"][1].tokens) == 20


def test_the_modifier_example_runs(registry):
    exec(blocks("docs/layers.md", "python")[0], names := {"__name__": __name__})
    assert [len(wiring.modifiers) for wiring in names["model"].decoder.wirings] == [0, 1, 1, 1]
    assert names["model"](torch.ones(1, 3).long()).logits.isfinite().all()


def test_the_models_pages_commands_run(cli):
    for line in blocks("docs/models.md", "sh")[0].splitlines():
        assert cli(*shlex.split(line)[1:], *["--dry-run"] * ("ablate" in line)).out


def test_the_mixer_example_obeys_the_laws(registry):
    exec(blocks("docs/layers.md", "python")[1], {"__name__": __name__})
    assert {check() for check in composition_checks("attention=retention", thorough=False)} == {None}


def test_the_family_example_imports_and_exports_what_transformers_computes(registry, tmp_path, cli):
    (tmp_path / "arcee.py").write_text(blocks("docs/pretrained.md", "python")[1])
    assert "1 checks passed" in cli("check", "--plugin", "arcee.py").out
    theirs = tiny("ArceeForCausalLM", tmp_path / "theirs")
    ours, given = plugformer.load(tmp_path / "theirs"), inputs(theirs.config)
    assert_close(*both(ours, theirs, given), 1e-4)
    assert plugformer.export(ours, tmp_path / "exported") == "ArceeForCausalLM"
    assert_close(*both(ours, type(theirs).from_pretrained(tmp_path / "exported"), given), 1e-4)
