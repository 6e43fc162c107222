"""Writing a new plugin package. `templates/KIND.template` is a working component of that kind."""

import keyword
import re
import sys
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from string import Template

from plugformer.registry.catalog import Registry
from plugformer.registry.errors import ConfigError, suggest
from plugformer.registry.hooks import CONTRACT_VERSION
from plugformer.registry.kinds import KINDS

TEMPLATES = files("plugformer.scaffold") / "templates"
PACKAGE_FILES = {"pyproject": "pyproject.toml", "readme": "README.md", "test": "tests/test_conformance.py"}


def kinds() -> list[str]:
    names = {template.name.removesuffix(".template") for template in TEMPLATES.iterdir()}
    return sorted(names - {*PACKAGE_FILES, "module"})


def write_plugin(folder: Path, kind: str, registry: Registry) -> str:
    """Write a package named after `folder`, and return the name of its component."""
    name = folder.name
    module = name.replace("-", "_").lower()
    if kind not in kinds():
        raise ConfigError(f"--kind {kind}: there is no template for it. {suggest(kind, kinds())}")
    reserved = keyword.iskeyword(module) or module in ("null", "true", "false", "inf", "nan")
    if not re.fullmatch(r"[a-z]([a-z0-9_]*[a-z0-9])?", module) or reserved:
        raise ConfigError(f"'{name}' cannot name a package. Use letters, digits, '-' and '_', such as my-{kind}.")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ConfigError(f"{folder} already exists and is not empty. Choose another name.")
    taken = find_spec(module)
    if module in sys.stdlib_module_names or (taken is not None and taken.origin is not None):
        raise ConfigError(f"'{name}' would hide the Python module {module}. Choose another name, such as my-{name}.")
    if module in registry[kind]:
        raise ConfigError(f"{kind}={module} is already registered. Choose another name.")
    title = module.title().replace("_", "")
    values = {"package": name, "module": module, "kind": kind, "contract": str(CONTRACT_VERSION)}
    values["cls"] = f"{title}Part" if keyword.iskeyword(title) or title == "Tensor" else title
    values["key"] = KINDS[kind].choosing(module)
    values["component"] = _filled(kind, values).rstrip()
    for template, path in {**PACKAGE_FILES, "module": f"src/{module}/__init__.py"}.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(_filled(template, values), encoding="utf-8")
    return module


def _filled(template: str, values: dict[str, str]) -> str:
    return Template((TEMPLATES / f"{template}.template").read_text(encoding="utf-8")).substitute(values)
