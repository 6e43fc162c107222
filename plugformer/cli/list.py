"""plugformer list"""

import json
import re
from argparse import ArgumentParser, Namespace

from rich.table import Table

from plugformer.cli.shared import console
from plugformer.composition.spec import Tree
from plugformer.registry.catalog import Registry
from plugformer.registry.errors import ConfigError, suggest
from plugformer.registry.options import REQUIRED, Option, type_name


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("kind", nargs="?", metavar="KIND", help="one kind, or `model` or `experiment`")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument(
        "--markdown", action="store_true", help="print the catalogue that docs/reference/parts.md holds"
    )


def run(args: Namespace) -> int:
    files = args.workspace.files()
    groups = [*files.registry.components, *files.registry.configs]
    if args.kind not in (None, *groups):
        raise ConfigError(f"'{args.kind}' is not a kind of component. {suggest(args.kind, groups)}")
    listing = {group: _items(files.registry, group) for group in groups if args.kind in (None, group)}
    for group, items in listing.items():
        items += [{"name": name, "package": "--config-dir", "summary": "", "options": {}} for name in files.own(group)]
    if args.json:
        print(json.dumps(listing, indent=2, default=repr))
        return 0
    if args.markdown:
        print(_markdown(listing))
        return 0
    for group, items in listing.items():
        table = Table(box=None, pad_edge=False)
        table.add_column(group, style="bold", no_wrap=True)
        table.add_column("package", no_wrap=True)
        table.add_column("what it is, and its options", overflow="fold")
        for item in items:
            options = [f"  {name}: {about['type']}{_shown(about)}" for name, about in item["options"].items()]
            table.add_row(item["name"], item["package"], "\n".join([item["summary"], *options]).strip("\n"))
        console().print(table, "")
    return 0


def _markdown(listing: dict[str, list[Tree]]) -> str:
    lines = [
        "# Components",
        "",
        "Written by `plugformer list --markdown`. Each class's docstring has its full formula.",
    ]
    for group, items in listing.items():
        if not items:
            continue
        lines += ["", f"## {group}", "", "| Name | What it is | Options and defaults |", "|---|---|---|"]
        for item in items:
            options = [
                f"`{n}={json.dumps(o['default'])}`" if "default" in o else f"`{n}` (required)"
                for n, o in item["options"].items()
            ]
            summary = re.sub(r"([|*])", r"\\\1", item["summary"]).replace("<", "&lt;")
            lines.append(f"| `{item['name']}` | {summary} | {', '.join(options)} |")
    return "\n".join(lines)


def _items(registry: Registry, group: str) -> list[Tree]:
    if group in registry.configs:
        return [
            {"name": name, "package": file.origin.package, "summary": file.summary, "options": {}}
            for name, file in registry.configs[group].items()
        ]
    return [
        {
            "name": name,
            "package": entry.origin.package,
            "summary": entry.summary,
            "options": {key: _about(option) for key, option in entry.options.items()},
        }
        for name, entry in registry[group].items()
    ]


def _about(option: Option) -> Tree:
    return {"type": type_name(option.annotation), **({} if option.default is REQUIRED else {"default": option.default})}


def _shown(about: Tree) -> str:
    return f" (default {json.dumps(about['default'], default=repr)})" if "default" in about else " (required)"
