"""The manual's commands run, and its links and catalogue are current. The plugin guide runs with the install tests."""

import re
import shlex
from pathlib import Path

import pytest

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


def test_the_tutorial_runs_with_short_trainings(registry, cli, tmp_path):
    (tmp_path / "reglu.py").write_text(blocks("docs/tutorial.md", "python")[0])
    for line in "".join(blocks("docs/tutorial.md", "sh")).replace("\\\n", " ").splitlines():
        words = shlex.split(line.replace("train.steps=300", "train.steps=2"))
        assert cli(*words[1:], *["--dry-run"] * ("ablate" in words)).out


def test_the_experiment_file_composes(cli, tmp_path):
    (tmp_path / "conf/experiment").mkdir(parents=True)
    (tmp_path / "conf/experiment/windows.yaml").write_text(blocks("docs/configuration.md", "yaml")[0])
    assert "local (window=16)" in cli("describe", "-m", "--config-dir", "conf", "experiment=windows").out


def test_the_models_pages_commands_run(cli):
    for line in blocks("docs/models.md", "sh")[0].splitlines():
        assert cli(*shlex.split(line)[1:], *["--dry-run"] * ("ablate" in line)).out


def test_the_family_example_passes_the_check(registry, tmp_path, cli):
    (tmp_path / "arcee.py").write_text(blocks("docs/pretrained.md", "python")[1])
    assert "1 checks passed" in cli("check", "--plugin", "arcee.py").out
