"""plugformer chat"""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from dataclasses import asdict

from plugformer.cli import inference
from plugformer.cli.shared import add_overrides
from plugformer.inference.conversation import Conversation


def add_arguments(parser: ArgumentParser) -> None:
    add_overrides(parser, multirun=False)
    inference.add_inputs(parser, "a turn of yours, in place of reading standard input")
    parser.add_argument("--system", metavar="TEXT", help="the system message")


def run(args: Namespace) -> int:
    turns = [*args.prompt, *inference.file_texts(args.input)]
    config = args.workspace.configure(args.overrides)
    with inference.running_model(config, "chat") as model:
        conversation = Conversation(model, args.system and inference.require_utf8(args.system), config.run.seed)
        for turn in map(inference.require_utf8, turns or _standard_input()):
            if args.json:
                inference.print_json({"prompt": turn, **asdict(conversation.reply(turn))})
            else:
                conversation.reply(turn, inference.print_piece)
                print(flush=True)
    return 0


def _standard_input() -> Iterator[str]:
    if terminal := sys.stdin.isatty():
        print("Type a message and press Enter. Ctrl-D ends the conversation.", file=sys.stderr)
    while True:
        try:
            line = input("> " if terminal and sys.stdout.isatty() else "")
        except EOFError:
            return
        if line.strip():
            yield line.removesuffix("\r")
