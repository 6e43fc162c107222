"""Where things lie."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
SOURCES = [path for top in ("plugformer", "registry", "components", "plugins") for path in (ROOT / top).rglob("*.py")]


def test_private_calls_into_pytorch_are_in_one_file():
    private = re.compile(r"\b(torch|nn)(\.\w+)*\._[a-zA-Z]|_orig_mod|_forward_hooks")
    assert [path.name for path in SOURCES if private.search(path.read_text())] == ["torch_internals.py"]
