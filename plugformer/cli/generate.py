"""plugformer generate"""

import json
from argparse import ArgumentParser, Namespace

from plugformer.cli.shared import add_overrides, configs
from plugformer.components.skeleton.model import Model
from plugformer.data.text import read_text
from plugformer.hardware import Hardware
from plugformer.models import create_model
from plugformer.registry.errors import ConfigError, InputError

BATCH = 32


def add_arguments(parser: ArgumentParser) -> None:
    add_overrides(parser)
    parser.add_argument("--prompt", action="append", default=[], help="text, or ids for a model with no tokenizer")
    parser.add_argument("--input", metavar="FILE", help="a file with one prompt per line")
    parser.add_argument("--json", action="store_true", help="print one line of JSON for each prompt")


def run(args: Namespace) -> int:
    prompts = args.prompt + (
        [line for line in read_text(args.input, "--input ").split("\n") if line.strip()] if args.input else []
    )
    if not prompts:
        raise InputError("There is no prompt. Give --prompt TEXT, or --input FILE with one on each line.")
    for label, config in configs(args):
        run = config.for_model("generate", "pretrained", "seed", "device", "precision", "threads").run
        if run.pretrained is None:
            raise ConfigError("generate needs a trained model. Add pretrained=FOLDER.")
        hardware = Hardware.choose(run)
        model = create_model(config).to(hardware.device)
        if label and not args.json:
            print(f"# {label}")
        for first in range(0, len(prompts), BATCH):
            batch = prompts[first : first + BATCH]
            with hardware.autocast():
                results = model.generate([_encode(model, prompt) for prompt in batch], seed=run.seed + first)
            for prompt, result in zip(batch, results, strict=True):
                text = (
                    " ".join(map(str, result.tokens))
                    if model.tokenizer is None
                    else model.tokenizer.decode(result.tokens)
                )
                if args.json:
                    print(json.dumps({"prompt": prompt, "text": text, "tokens": result.tokens, "score": result.score}))
                else:
                    print(text if model.reads_source or model.tokenizer is None else prompt + text)
    return 0


def _encode(model: Model, prompt: str) -> list[int]:
    if model.tokenizer is not None:
        return model.tokenizer.encode(prompt)
    try:
        return [int(word) for word in prompt.replace(",", " ").split()]
    except ValueError:
        raise InputError(
            f"This model has no tokenizer, so a prompt is token ids such as '5 6 7', not {prompt!r}."
        ) from None
