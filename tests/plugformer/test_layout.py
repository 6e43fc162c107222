"""Where things lie."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
SOURCES = [path for top in ("plugformer", "registry", "components", "plugins") for path in (ROOT / top).rglob("*.py")]


def test_private_calls_into_pytorch_are_in_one_file():
    private = re.compile(r"\b(torch|nn)(\.\w+)*\._[a-zA-Z]|_orig_mod|_forward_hooks")
    assert [path.name for path in SOURCES if private.search(path.read_text())] == ["torch_internals.py"]


def test_the_source_uses_no_mocks_and_leaves_the_command_line_alone():
    mock = re.compile(r"^\s*(import|from) (unittest|mock)\b", re.MULTILINE)
    sets_argv = re.compile(r"""sys\.argv(\[.*\])? *\+?=[^=]|sys\.argv\.\w+\(|sys, ["']argv""")
    assert [path.name for path in SOURCES if mock.search(text := path.read_text()) or sets_argv.search(text)] == []
