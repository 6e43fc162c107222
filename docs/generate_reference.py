"""Write the pages of docs/reference from the code's own docstrings and help. `make reference` runs this."""

import ast
import inspect
import io
import json
import os
import pkgutil
import re
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, fields, is_dataclass
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from types import ModuleType
from typing import Any

from plugformer import api
from plugformer.cli import COMMANDS
from plugformer.cli.main import main
from plugformer.composition.keys import MODEL_KEYS, STACK_KEYS
from plugformer.composition.resolve import model_defaults
from plugformer.composition.run import Affects, RunSpec
from plugformer.composition.spec import Choice, LayerSpec, ModelSpec, StackSpec, kind_of
from plugformer.composition.sweep import SweepSpec
from plugformer.registry import contracts
from plugformer.registry.contracts import optional
from plugformer.registry.discovery import installed
from plugformer.registry.kinds import KINDS, Kind
from plugformer.registry.options import type_name

FOLDER = Path(__file__).parent / "reference"
NOTICE = "<!-- Written by `make reference`. Edit the docstrings or the help texts that it comes from. -->"
INTERNAL = "For the framework"
"""A docstring that starts with this is left out of the reference."""
CODE = re.compile(r"(```.*?```|`[^`]*`)", re.DOTALL)


# Reading docstrings


@dataclass(frozen=True)
class Member:
    """A method, an attribute or a constant, as its source declares it."""

    name: str
    declaration: str
    """Such as `allows(query, key)` or `relative = False`."""
    doc: str
    required: bool = False


def members(owner: type | ModuleType) -> list[Member]:
    """What a class or module declares. This reads the source, since Python discards the docstrings of attributes."""
    body = ast.parse(textwrap.dedent(inspect.getsource(owner))).body
    if body and isinstance(owner, type) and isinstance(body[0], ast.ClassDef):
        body = body[0].body
    found = []
    for node, following in pairwise([*body, ast.Pass()]):
        if isinstance(node, ast.FunctionDef):
            found.append(_method(node))
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            found.append(_attribute(node, following))
    return [member for member in found if member.name == "__call__" or not member.name.startswith("_")]


def _method(node: ast.FunctionDef) -> Member:
    decorators = [ast.unparse(decorator) for decorator in node.decorator_list]
    for argument in ast.walk(node.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    arguments = re.sub(r"^(self|cls)(, )?", "", ast.unparse(node.args))
    declaration = node.name if "property" in decorators else f"{node.name}({arguments})"
    return Member(node.name, declaration, ast.get_docstring(node) or "", required="abstractmethod" in decorators)


def _attribute(node: ast.Assign | ast.AnnAssign, following: ast.stmt) -> Member:
    name = ast.unparse(node.target if isinstance(node, ast.AnnAssign) else node.targets[0])
    try:
        declaration = name if node.value is None else f"{name} = {ast.literal_eval(node.value)!r}"
    except ValueError:  # a computed value would mean little to the reader
        declaration = name
    text = (
        following.value.value if isinstance(following, ast.Expr) and isinstance(following.value, ast.Constant) else ""
    )
    return Member(name, declaration, inspect.cleandoc(str(text)))


def docs_of(*owners: type) -> dict[str, str]:
    return {member.name: member.doc for owner in owners for member in members(owner) if member.doc}


# Writing Markdown


def escaped(text: str) -> str:
    """Escape the characters outside code that Markdown would take for emphasis or HTML."""
    pieces = CODE.split(text)
    pieces[::2] = [piece.replace("*", r"\*").replace("<", "&lt;") for piece in pieces[::2]]
    return "".join(pieces)


def one_line(text: str) -> str:
    return escaped(" ".join(text.split()))


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def code_list(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def printed(*arguments: str) -> str:
    """What `plugformer ARGUMENTS` prints."""
    with redirect_stdout(io.StringIO()) as output:
        if main(arguments) != 0:
            raise RuntimeError(f"`plugformer {' '.join(arguments)}` failed.")
    return output.getvalue()


# keys.md


def keys_page() -> Iterator[str]:
    yield "# Keys"
    yield (
        "Set a key as `KEY=VALUE`, on the command line or in a YAML file. A key that chooses a part takes its options "
        "as `KEY.OPTION=VALUE`."
    )
    yield "## Model keys"
    yield (
        "The defaults apply where the preset or the checkpoint says nothing. A stack's key can be narrowed with "
        "`encoder.` or `decoder.`, and a layer's also with `layers.3.` or `layers.every4.`."
    )
    yield table(["Key", "Type", "Default", "Scope", "Meaning"], _model_keys())
    yield "## Run keys"
    yield table(["Key", "Type", "Default", "Affects", "Meaning"], _run_keys(RunSpec))
    effects = [[_effect(Affects[name]), one_line(doc)] for name, doc in docs_of(Affects).items()]
    yield table(["Affects", "What the key can change"], effects)
    yield "## Sweep keys"
    yield "`plugformer ablate` takes these as well."
    yield table(["Key", "Type", "Default", "Meaning"], _sweep_keys())


def _model_keys() -> Iterator[list[str]]:
    defaults = model_defaults()
    docs = docs_of(LayerSpec, StackSpec, ModelSpec)
    layer_fields = [field.name for field in fields(LayerSpec)]
    lists = [kind.listed_as for kind in KINDS.values() if kind.listed_as and kind.part_of == "model"]
    for key in [*MODEL_KEYS, *lists]:
        if key in layer_fields:
            scope = "layer"
        elif key in STACK_KEYS:
            scope = "stack"
        else:
            scope = "model"
        option = MODEL_KEYS.get(key)
        annotation, fallback = (Choice, None) if option is None else (option.annotation, option.default)
        name, shown_type, default, meaning = _key(key, annotation, defaults.get(key, fallback), docs.get(key, ""))
        yield [name, shown_type, default, scope, meaning]


def _run_keys(section: Any, prefix: str = "") -> Iterator[list[str]]:
    docs = docs_of(section)
    for field in fields(section):
        if is_dataclass(field.type) and field.type is not Choice:
            yield from _run_keys(field.type, f"{prefix}{field.name}.")
        else:
            name, shown_type, default, meaning = _key(
                prefix + field.name, field.type, field.default, docs.get(field.name, "")
            )
            yield [name, shown_type, default, _effect(field.metadata["affects"]), meaning]


def _sweep_keys() -> Iterator[list[str]]:
    docs = docs_of(SweepSpec)
    for field in fields(SweepSpec):
        yield _key(field.name, field.type, field.default, docs.get(field.name, ""))


def _key(key: str, annotation: Any, default: Any, doc: str) -> list[str]:
    """A key's name, type, default and meaning. A key that chooses a part links to the parts of its kind."""
    for kind in KINDS.values():
        if key == kind.listed_as:
            return [f"`{key}.NAME`", f"bool, for each {_parts_link(kind)}", "`false`", one_line(doc or kind.summary)]
        if kind_of(key) == kind.name:
            return [f"`{key}`", _parts_link(kind), _value(default), one_line(doc or kind.summary)]
    return [f"`{key}`", escaped(type_name(annotation).replace(" | ", " or ")), _value(default), one_line(doc)]


def _value(value: Any) -> str:
    if isinstance(value, Choice):
        value = value.name
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


def _effect(affects: Affects) -> str:
    return affects.name.lower().replace("_", " ")


def _parts_link(kind: Kind) -> str:
    """A kind with no parts has no section to link to."""
    return f"[{kind.name}](parts.md#{kind.name})" if len(installed()[kind.name]) else kind.name


# contracts.md


def contracts_page() -> Iterator[str]:
    modules = [
        import_module(f"{contracts.__name__}.{found.name}") for found in pkgutil.iter_modules(contracts.__path__)
    ]
    classes = [cls for module in modules for cls in _classes_in(module)]
    bases = tuple(kind.contract for kind in KINDS.values() if kind.contract in classes)
    others = [cls for cls in classes if not issubclass(cls, bases)]
    helpers = sorted((cls for cls in others if cls.__name__ in api.__all__), key=lambda cls: cls.__name__)
    protocols = [cls for cls in others if cls not in helpers]
    anchors = {cls.__name__: cls.__name__.lower() for cls in helpers}

    def linked(blocks: Iterable[str]) -> Iterator[str]:
        for block in blocks:
            yield re.sub(r"`(\w+)`", lambda m: f"[{m[0]}](#{anchors[m[1]]})" if m[1] in anchors else m[0], block)

    yield "# Contracts"
    yield escaped(inspect.getdoc(contracts) or "")
    yield "## Kinds"
    for kind in KINDS.values():
        yield f"### {kind.name}"
        yield from linked(_kind(kind, classes))
    yield "## Optional attributes"
    yield escaped(inspect.getdoc(optional) or "")
    yield from linked([_member_list(member for cls in protocols for member in members(cls))])
    yield "## Supporting types"
    constants = [member for module in modules for member in members(module) if member.name in api.__all__]
    yield from linked([_member_list(constants)])
    for cls in helpers:
        yield f"### {cls.__name__}"
        yield from linked(_class(cls))


def _classes_in(module: ModuleType) -> list[type]:
    return [cls for cls in vars(module).values() if inspect.isclass(cls) and cls.__module__ == module.__name__]


def _kind(kind: Kind, classes: list[type]) -> Iterator[str]:
    from_torch = kind.contract.__module__.startswith("torch.")
    facts = [f"Base class: `{'nn.' if from_torch else ''}{kind.contract.__name__}`."]
    if kind.provides:
        facts.append(f"The constructor may take {code_list(kind.provides)}.")
    if kind.shared:
        facts.append(f"A swap keeps the options {code_list(kind.shared)}.")
    yield " ".join(facts)
    if from_torch:
        yield f"{escaped(kind.summary)} See [Constructors](#constructors) for an example."
        return
    yield from _class(kind.contract)
    for cls in classes:
        if kind.contract in cls.__bases__:
            yield f"#### {cls.__name__}"
            yield from _class(cls)


def _class(cls: type) -> Iterator[str]:
    declared = members(cls)
    if is_dataclass(cls) or issubclass(cls, tuple):
        names = inspect.get_annotations(cls)
        arguments = [member.declaration.replace(" = ", "=") for member in declared if member.name in names]
        if arguments:
            yield f"`{cls.__name__}({', '.join(arguments)})`"
    yield escaped(inspect.cleandoc(cls.__doc__ or ""))
    yield _member_list(declared)


def _member_list(declared: Iterable[Member]) -> str:
    lines = []
    for member in declared:
        if (member.doc or member.required) and not member.doc.startswith(INTERNAL):
            mark = " (required)" if member.required else ""
            lines.append(f"- **`{member.declaration}`**{mark}: {one_line(member.doc)}")
    return "\n".join(lines)


# parts.md


def parts_page() -> Iterator[str]:
    yield printed("list", "--markdown").strip()


# commands.md


def commands_page() -> Iterator[str]:
    arguments = {command: _arguments(command) for command in COMMANDS}
    uses = Counter(argument for listed in arguments.values() for argument in listed)
    common = [argument for argument, count in uses.items() if count > len(COMMANDS) / 2]
    rows = []
    for argument in common:
        exceptions = [command for command in COMMANDS if argument not in arguments[command]]
        rows.append([*argument, f"all but {code_list(exceptions)}" if exceptions else "all"])
    yield "# Commands"
    yield f"Run each as `plugformer COMMAND`. {one_line(main.__doc__ or '')} Most commands take these arguments:"
    yield table(["Argument", "Meaning", "Commands"], rows)
    for command, summary in COMMANDS.items():
        yield f"## {command}"
        yield escaped(summary)
        if own := [argument for argument in arguments[command] if argument not in common]:
            yield table(["Argument", "Meaning"], own)


def _arguments(command: str) -> list[tuple[str, str]]:
    """Each argument's spellings and help. argparse's layout is not copied, since it varies with Python's version."""
    os.environ["COLUMNS"] = "10000"  # argparse wraps its help to the terminal's width
    help_text = printed(command, "--help")
    sections = re.findall(r"^(?:positional arguments|options):(\n.*?)(?:\n\n|\Z)", help_text, re.M | re.S)
    arguments = []
    for entry in re.split(r"\n  (?=\S)", "".join(sections))[1:]:
        invocation, *meaning = re.split(r"\s{2,}", entry.strip())
        # Python 3.13 shortened `--cfg JOB, -c JOB` to `--cfg, -c JOB`.
        *others, last = invocation.split(", ")
        spellings = ", ".join([*(other.split()[0] for other in others), last])
        shown = " or ".join(f"`{form}`" for form in spellings.split(" | "))  # a table cannot hold a bar inside code
        arguments.append((shown, one_line(" ".join(meaning))))
    return arguments


def pages() -> dict[str, str]:
    """The text of each page, by its file's name."""
    writers = {"keys": keys_page, "contracts": contracts_page, "parts": parts_page, "commands": commands_page}
    return {f"{name}.md": "\n\n".join([*filter(None, write()), NOTICE]) + "\n" for name, write in writers.items()}


if __name__ == "__main__":
    for name, text in pages().items():
        (FOLDER / name).write_text(text, encoding="utf-8")
