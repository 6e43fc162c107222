"""plugformer predict"""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path

from PIL import Image

from plugformer.cli import generate, inference
from plugformer.cli.shared import add_overrides
from plugformer.components.architectures import Model
from plugformer.composition.resolve import GENERATION_KEYS
from plugformer.composition.spec import Tree
from plugformer.inference.prediction import Item, Predictor
from plugformer.registry.errors import ConfigError, InputError


def add_arguments(parser: ArgumentParser) -> None:
    add_overrides(parser)
    inference.add_inputs(parser, "a text (for an image model, --prompt and --input name images or folders of them)")
    inference.add_batching(parser)
    parser.add_argument("--pair", action="append", default=[], metavar="TEXT", help="the second text of a --prompt")
    parser.add_argument("--pairs", action="store_true", help="each line of --input is two texts with a tab between")
    parser.add_argument(
        "--top", type=inference.positive_int, default=5, metavar="N", help="labels or words to show (default: 5)"
    )


def run(args: Namespace) -> int:
    inference.require_inputs(args)
    if args.pair and len(args.pair) != len(args.prompt):
        raise InputError(
            f"There are {len(args.prompt)} --prompt and {len(args.pair)} --pair. Give one of each per pair."
        )
    if args.pairs and (args.whole or not args.input):
        raise InputError("--pairs splits the lines of --input FILE, so it needs that and cannot go with --whole.")
    for config in inference.each_config(args):
        with inference.running_model(config, "predict") as model:
            items = _texts(model, args) if model.embedding.image_format is None else _images(args)
            if model.causal and model.head.predicts_tokens and all(item.pair is None for item in items):
                generate.complete(model, [item.input for item in items], config.run.seed, args)
                continue
            for key in config.typed.keys() & GENERATION_KEYS:
                raise ConfigError(f"{key} would do nothing: this model does not generate. Leave it out.")
            items = [Item(inference.require_utf8(args.prefix) + item.input, item.pair) for item in items]
            for result in Predictor(model, args.top, args.batch_size, args.truncate)(items):
                if args.json:
                    inference.print_json(args.label | result)
                else:
                    print(*_lines(result, alone=len(items) == 1), sep="\n", flush=True)
    return 0


def _texts(model: Model, args: Namespace) -> list[Item]:
    items = [
        Item(inference.require_utf8(text), pair and inference.require_utf8(pair))
        for text, pair in zip_longest(args.prompt, args.pair)
    ]
    for text in inference.file_texts(args.input, args.whole):
        columns = text.split("\t") if args.pairs or (model.head.pools and not args.whole) else [text]
        # For a classifier, a second column is as likely to be the answer as a second text.
        if len(columns) == 2 and (args.pairs or not model.head.labels):
            items.append(Item(*columns))
        elif len(columns) == 1 and not args.pairs:
            items.append(Item(text))
        else:
            raise InputError(
                f"The --input line {text[:60]!r} has {len(columns)} tab-separated columns. Give one text on each "
                "line, or two with --pairs. To score a labelled file, use `plugformer eval`."
            )
    return items


def _images(args: Namespace) -> list[Item]:
    for flag in ("whole", "prefix", "truncate", "pairs"):
        if getattr(args, flag):
            raise InputError(f"--{flag} would do nothing: this model reads images.")
    items = [Item(*pair) for pair in zip(args.prompt, args.pair, strict=False)]
    suffixes = {suffix for suffix, kind in Image.registered_extensions().items() if kind in Image.OPEN}
    for path in map(Path, [*args.prompt[len(items) :], *args.input]):
        inside = sorted(file for file in path.rglob("[!.]*") if file.suffix.lower() in suffixes)
        if path.is_dir() and not inside:
            raise InputError(f"There are no images in {path}.")
        items += [Item(str(file)) for file in inside or [path]]
    return items


def _lines(result: Tree, alone: bool) -> Iterator[str]:
    yield " | ".join(result[key] for key in ("input", "pair") if key in result)
    for label in result.get("labels", ()):
        yield f"  {label['score']:.4f}  {label['label']}"
    for number, candidates in enumerate(result.get("masks", ()), 1):
        if len(result["masks"]) > 1:
            yield f"  mask {number}"
        yield from (f"  {word['score']:.4f}  {word['token'].strip() or repr(word['token'])}" for word in candidates)
    for entity in result.get("entities", ()):
        yield "  {score:.4f}  {label}  {text}  [{start}:{end}]".format(**entity)
    if result.get("entities") == []:
        yield "  no entities"
    if "vector" in result and alone:
        yield "  " + " ".join(f"{value:.6g}" for value in result["vector"])
    elif "similarity" in result:
        yield f"  {result['similarity']:.4f}  similarity" + (" to the first" if "vector" in result else "")
