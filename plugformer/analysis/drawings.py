"""Pictures of patterns and of attention weights."""

import math
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor

from plugformer.blueprint import Blueprint
from plugformer.components.architectures import Model
from plugformer.components.model.wiring import Wiring
from plugformer.registry.contracts.sight import Span
from plugformer.registry.errors import ConfigError, InputError

LONGEST_PATTERN, LONGEST_PROMPT, MOST_PANELS, MOST_LABELS = 4096, 512, 48, 40
COLUMNS, PANEL_INCHES = 4, 3.4


def draw_patterns(model: Model, length: int | None, path: Path) -> None:
    """One panel for each distinct pattern in each stack. The default length shows a few of the widest window."""
    layers: dict[tuple[str, int], list[Wiring]] = {}
    for role, stack in zip(model.roles, model.stacks, strict=True):
        for wiring in stack.wirings:
            if "pattern" in wiring.attention.uses:
                layers.setdefault((role.name, id(wiring.pattern)), []).append(wiring)
    reaches = [w.pattern.reach() for (w, *_) in layers.values() if w.pattern is not None]
    length = length or min(LONGEST_PATTERN, max([32, *(4 * (r.distance + 1) for r in reaches if r is not None)]))
    if length > LONGEST_PATTERN:
        raise ConfigError(f"--length {length} is too long to draw. Use {LONGEST_PATTERN} or less.")
    order = torch.arange(length)[None]
    panels = {}
    for (name, _), wirings in layers.items():
        mask = wirings[0].sight(Span(order, order), Span(order, order), 0, True).mask()
        indices = [wiring.path.rpartition(".")[2] for wiring in wirings]
        listed = ", ".join(indices if len(indices) <= 6 else [*indices[:4], "...", indices[-1]])
        visible = torch.ones(()) if mask is None else mask[0, 0].float()
        noun = "layers" if len(indices) > 1 else "layer"
        panels[f"{name} {noun} {listed}"] = visible.expand(length, length)
    _save(panels, None, path)


def draw_weights(blueprint: Blueprint, prompt: str, path: Path) -> None:
    """Each layer's self-attention on the prompt, averaged over heads; for an encoder-decoder, the encoder's."""
    model = None if blueprint.checkpoint is None else blueprint.create()
    if model is None or model.tokenizer is None:
        raise ConfigError("--prompt draws a trained model's weights. Add pretrained=..., saved with a tokenizer.")
    ids = model.tokenizer.encode(prompt)
    if not 0 < len(ids) <= LONGEST_PROMPT:
        raise InputError(f"--prompt has {len(ids)} tokens. Give from 1 to {LONGEST_PROMPT}.")
    tokens = torch.tensor([ids])
    with torch.no_grad():
        if model.reads_source:
            out = model(torch.tensor([[model.start_token]]), source=tokens, attention_weights=True)
        else:
            out = model(tokens, attention_weights=True)
    shown = {
        name: w[0].float().mean(0) for name, w in out.attention_weights.items() if name.startswith(model.roles[0].name)
    }
    labels = [repr(model.tokenizer.decode([token]))[1:-1] for token in ids] if len(ids) <= MOST_LABELS else None
    _save({name.removesuffix(".attention"): weights for name, weights in shown.items()}, labels, path)


def _save(panels: dict[str, Tensor], labels: list[str] | None, path: Path) -> None:
    if not panels:
        raise ConfigError("--draw has nothing to show: no layer of this model uses attention weights or a pattern.")
    shown = list(panels.items())[:: math.ceil(len(panels) / MOST_PANELS)]
    columns, rows = min(COLUMNS, len(shown)), math.ceil(len(shown) / COLUMNS)
    figure = Figure(figsize=(PANEL_INCHES * columns, PANEL_INCHES * rows), dpi=130, layout="constrained")
    for place, (title, values) in enumerate(shown, 1):
        axes = figure.add_subplot(rows, columns, place, xlabel="key", ylabel="query")
        axes.set_title(title, fontsize=10)
        axes.imshow(values.numpy(), cmap="Blues", vmin=0, aspect="auto")
        if labels is not None:
            axes.set_xticks(range(len(labels)), labels, rotation=90, fontsize=6, parse_math=False)
            axes.set_yticks(range(len(labels)), labels, fontsize=6, parse_math=False)
    write_picture(figure, path)


def write_picture(figure: Figure, path: Path) -> None:
    if path.suffix.lower().lstrip(".") not in figure.canvas.get_supported_filetypes():
        raise ConfigError(f"--draw {path}: end the name with .png, .svg or .pdf.")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
