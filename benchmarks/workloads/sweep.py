"""Whole sweeps, as commands with default settings: against a plain loop over transformers."""

import json
import shutil
import subprocess
import sys
from functools import partial
from itertools import product
from pathlib import Path

import torch
from contest import OURS, Contest, Entry, Setting

from plugformer.composition.config import configure
from plugformer.training.job import Job
from plugformer.training.optimisation.schedules import lr_factors

ROOT = Path(__file__).parents[2]
POSITIONALS, SEEDS = ("sinusoidal", "rope", "alibi"), 3
DESIGNS = {"width 64": [], "width 128": ["dim=128", "train.steps=100"]}
"""Changes to `experiment=demo`."""
LLAMA_NAMES = {
    "embedding.tokens": "model.embed_tokens",
    "decoder.final_norm": "model.norm",
    "head.output": "lm_head",
    "decoder.": "model.",
    "norms.attention": "input_layernorm",
    "norms.feedforward": "post_attention_layernorm",
    **{f"attention.{name}": f"self_attn.{name[0]}_proj" for name in ("query", "key", "value", "out")},
    **{f"feedforward.{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
}


def sweep(setting: Setting) -> list[Contest]:
    contests = []
    for title, changes in DESIGNS.items():
        overrides = ["experiment=demo", *changes]
        folder = setting.scratch / title
        rivals = {OURS: partial(_ablate, overrides, folder / "ours"), "transformers": partial(_loop, overrides, folder)}
        targets = {"transformers": 2}
        contests.append(Contest(f"Sweep, {title}", rivals, _same_losses, targets, None, most_rounds=2, commands=True))
    return contests


def command_entry(arguments: list, out: Path, answer) -> Entry:
    def turn():
        shutil.rmtree(out, ignore_errors=True)
        subprocess.run([sys.executable, *arguments], cwd=ROOT, check=True, capture_output=True)

    return Entry(turn, answer, warm_ups=0)


def _ablate(overrides: list[str], out: Path) -> Entry:
    def scores():
        results = [json.loads(path.read_text("utf-8")) for path in out.rglob("result.json")]
        return {" ".join(result["overrides"][-2:]): result["metrics"] for result in results}

    return command_entry(["-m", "plugformer", "ablate", *overrides, f"out='{out}'"], out, scores)


def _loop(overrides: list[str], folder: Path) -> Entry:
    prepared, out = folder / "prepared", folder / "transformers"
    prepared.mkdir(parents=True)
    for positional, seed in product(POSITIONALS, range(SEEDS)):
        own = [f"positional={positional}", f"seed={seed}"]
        torch.save(_prepared(Job.prepare(configure([*overrides, *own])), positional), prepared / f"{' '.join(own)}.pt")
    script = ROOT / "benchmarks/transformers_sweep.py"
    return command_entry([script, prepared, out], out, lambda: json.loads((out / "scores.json").read_text()))


def _prepared(job: Job, positional: str) -> dict:
    """The initial weights, batches and schedule of one of our runs, so that the loop can reach the same losses."""
    model, train, weights = job.blueprint.create(job.task.tokenizer), job.run.train, {}
    for name, weight in model.state_dict().items():
        for ours, theirs in LLAMA_NAMES.items():
            name = name.replace(ours, theirs)
        weights[name] = weight
    layers, longest = model.decoder.layers, max(job.at_lengths)
    heads, positions = layers[0].attention.heads.query, torch.arange(longest)
    sizes = model.spec.vocab_size, model.spec.dim, layers[0].feedforward.up.out_features, len(layers), heads, 1e-5
    names = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads rms_norm_eps"
    run = {
        "config": dict(zip(names.split(), sizes, strict=True)),
        "weights": weights,
        "batches": [job.task.batch(job.data_seed, step, train.batch_size) for step in range(train.steps)],
        "schedule": list(map(lr_factors(job.run, job.config.registry), range(train.steps))),
        "validation": {
            f"val_loss@{length}": list(task.validation(train.batch_size * train.length // length))
            for length, task in job.at_lengths.items()
        },
    }
    (part,) = model.decoder.positionals.values()
    if positional == "sinusoidal":
        run["sinusoids"] = part.embed(torch.zeros(1, longest, model.spec.dim), positions[None])[0]
    if positional == "alibi":
        bias = part.bias(torch.arange(heads).view(1, -1, 1, 1), positions[:, None], positions)
        run["alibi"] = bias.masked_fill(positions > positions[:, None], -torch.inf)
    return run


def _same_losses(answers: dict[str, dict[str, dict[str, float]]]) -> str:
    expected = [(run, metric, loss) for run, its in answers["transformers"].items() for metric, loss in its.items()]
    apart = max(abs(scores[run][metric] / loss - 1) for scores in answers.values() for run, metric, loss in expected)
    assert apart <= 1e-4, f"the losses differ by {apart:.0e} of their size: {answers}"
    return f"all {len(expected)} validation losses agree to {apart:.0e} of their size."
