"""Registers the built-in parts of a run, and the bundled YAML, through the hook that any package uses."""

from pathlib import Path

from plugformer import conf
from plugformer.data import text, tokenizers
from plugformer.registry.catalog import Registrar
from plugformer.registry.hooks import hookimpl
from plugformer.tasks import language, probes, reversal
from plugformer.training import optimizers, schedules


@hookimpl
def plugformer_register(registry: Registrar) -> None:
    registry.add("task", "lm", language.LanguageModelling)
    registry.add("task", "reverse", reversal.Reversal)
    registry.add("task", "copy", probes.Copy)
    registry.add("task", "recall", probes.Recall)
    registry.add("data", "pydoc", text.LanguageReference)
    registry.add("data", "text", text.TextFile)
    registry.add("tokenizer", "char", tokenizers.Characters)
    registry.add("tokenizer", "byte", tokenizers.Bytes)
    registry.add("tokenizer", "bpe", tokenizers.BytePairs)
    registry.add("optimizer", "adamw", optimizers.AdamW)
    registry.add("optimizer", "muon", optimizers.Muon)
    registry.add("schedule", "trapezoid", schedules.Trapezoid)
    registry.add("schedule", "cosine", schedules.Cosine)
    registry.add("schedule", "constant", schedules.Constant)
    registry.add("schedule", "inverse_sqrt", schedules.InverseSqrt)
    registry.add_configs(Path(conf.__file__).parent)
