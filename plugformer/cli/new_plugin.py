"""plugformer new-plugin"""

import shlex
from argparse import ArgumentParser, Namespace
from pathlib import Path

from plugformer.registry.errors import ConfigError
from plugformer.scaffold import kinds, write_plugin


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "name", nargs="?", type=Path, metavar="NAME", help="the folder to write, which names the package"
    )
    parser.add_argument("--kind", metavar="KIND", help=f"one of: {', '.join(kinds())}")


def run(args: Namespace) -> int:
    if args.name is None or args.kind is None:
        raise ConfigError("Give a name and a kind, as in: plugformer new-plugin my-norm --kind norm")
    module = write_plugin(args.name, args.kind, args.workspace.files().registry)
    place = shlex.quote(str(args.name) if args.name.is_absolute() else f"./{args.name}")
    print(f"Wrote {args.name}. Its {args.kind} is in {args.name / 'src' / module / '__init__.py'}. Next:")
    print(f"  pip install --editable {place}\n  plugformer check {args.kind}={module}")
    return 0
