"""The manual's examples run, and its links and catalogue are current. The tutorial runs with the install tests."""

import re
import shlex
from pathlib import Path

import pytest
import torch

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
