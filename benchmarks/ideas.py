"""Three modifiers against `reference`, and speculative decoding against greedy. Exits 1 on a missed target."""

import argparse
import sys
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import torch
from attention import WIDTH, Bench
from measuring import Measured, Work, machine, ratio, seconds

import plugformer
from plugformer.registry.discovery import load_file

IDEAS = Path(__file__).resolve().parents[1] / "examples/plugformer-ideas/src/plugformer_ideas/__init__.py"
CPU, HEADS, LENGTH, NEW = torch.device("cpu"), 4, 4096, 128


def one_layer(device: torch.device, *overrides: str) -> plugformer.Model:
    """Next to nothing but attention."""
    sizes = (f"dim={HEADS * WIDTH}", f"heads={HEADS}", "depth=1", "feedforward.hidden=8", "vocab_size=16")
    return plugformer.build(*sizes, *overrides).to(device)


def modifiers(rounds: int, device: torch.device) -> bool:
    """The targets are a CPU's. On a GPU the gradients must agree, and the figures are only reported."""
    bench, tokens = Bench(device, torch.float32, 1, HEADS, rounds), torch.randint(16, (1, LENGTH)).to(device)

    def work(model: plugformer.Model) -> Work:
        return lambda: torch.autograd.grad(model(tokens).logits.square().sum(), list(model.parameters()))

    for name in ("soft_cap", "sinks", "forgetting"):
        models = {
            f"{b}, {name}": one_layer(device, f"modifiers.{name}=true", f"backend={b}")
            for b in ("reference", "flash", "sparse")
        }
        rivals = {label: work(model) for label, model in models.items()}
        expected, *found = (torch.cat([gradient.flatten() for gradient in run()]) for run in rivals.values())
        for gradients in found:
            torch.testing.assert_close(gradients, expected, rtol=0, atol=1e-5 * float(expected.abs().max()))
        bench.run(rivals)
        reference, *others = rivals
        for other in others if device == CPU else ():
            bench.time_ratio(reference, other, at_least=2)
            bench.memory_ratio(other, reference, at_most=0.1)
    print(bench.markdown(), end="\n\n")
    return bench.passed


@torch.no_grad()
def bfloat16(rounds: int, device: torch.device) -> bool:
    """The relative error of the logits at 8,192 tokens, which needs no rounds."""
    tokens, errors = torch.randint(16, (1, 2 * LENGTH)).to(device), []
    for overrides in ((), ("modifiers.forgetting=true",)):
        exact = (model := one_layer(device, *overrides))(tokens).logits
        with torch.autocast(device.type, torch.bfloat16):
            errors.append(float((model(tokens).logits - exact).norm() / exact.norm()))
    print("In bfloat16, plain attention is {:.2%} from float32, and forgetting attention {:.2%}.\n".format(*errors))
    return errors[1] <= 2 * errors[0]


def speculative(rounds: int, device: torch.device) -> bool:
    model, words = plugformer.load("openai-community/gpt2"), topics["class"].split()
    passage, opening = " ".join(words[:130]), " ".join(words[:12])
    lookup = plugformer.component("decoding", "speculative")
    drafted = plugformer.component("decoding", "speculative", draft="distilbert/distilgpt2")
    sampling = [plugformer.component("decoding", name, temperature=1.0) for name in ("sample", "speculative")]
    cases = {
        "copying a passage, by lookup": (f"{passage}\n\n{opening}", None, lookup, 1.5),
        "the same, drafted by DistilGPT-2": (f"{passage}\n\n{opening}", None, drafted, 0),
        "sampling new text, by lookup": ("The old lighthouse keeper", *sampling, 0),
    }
    print(
        machine(device), "", "| GPT-2 | Plain tokens/s | Speculative | Speed-up | Target |", "|---" * 5 + "|", sep="\n"
    )
    passed = True
    for title, (text, plain, ours, target) in cases.items():
        generate = partial(model.generate, [model.tokenizer.prompt(text)], NEW, eos=None, seed=0)
        rivals = {"plain": partial(generate, decoding=plain), "ours": partial(generate, decoding=ours)}
        assert rivals["plain"]()[0].tokens == rivals["ours"]()[0].tokens, f"{title}: the tokens differ"
        times = [[seconds(work, device) for work in rivals.values()] for _ in range(rounds)]
        results = [Measured(list(its), 0) for its in zip(*times, strict=True)]
        speedup, shown = ratio(*results)
        speeds = " | ".join(f"{NEW / result.median:.0f}" for result in results)
        verdict = f"{target:g}" if target else ""
        if speedup < target:
            verdict += " MISSED"
        print(f"| {title} | {speeds} | {shown} | {verdict} |")
        passed &= speedup >= target
    return passed


def main() -> int:
    parts = {part.__name__: part for part in (modifiers, bfloat16, speculative)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", choices=parts, action="append", help="default: all that suit the device")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if args.device == "cuda":
        del parts["speculative"]
        if "speculative" in (args.part or ()):
            parser.error("--part speculative is timed on a CPU alone")
    sys.path.insert(0, str(IDEAS.parents[1]))
    load_file(IDEAS)
    torch.manual_seed(0)
    met = [parts[name](args.rounds, torch.device(args.device)) for name in args.part or parts]
    return int(not all(met))


if __name__ == "__main__":
    raise SystemExit(main())
